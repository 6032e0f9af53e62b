import collections
import dataclasses

import numpy as np
import pytest
import torch
from helpers import BIG, STRATEGIES, Ordered
from unit.pool.test_snapshots import echoed

from evalkit import AsyncEvaluator

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    words: list


@pytest.mark.parametrize("first_kept", [0, 6])
def test_a_kept_input_is_never_a_view_of_reused_memory(first_kept):
    class Late(Ordered):
        def update(self, output):
            if output[0] >= first_kept:
                self.seen.append(output.numpy()[:1])

    with AsyncEvaluator({"m": Late()}, strategy="process", max_bytes=1) as pool:
        pool_of_one = [torch.full((BIG,), value) for value in range(12)]
        for tensor in pool_of_one:
            pool.update(tensor)
        assert pool.compute()["m"] == list(range(first_kept, 12))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_snapshots_keep_their_types(strategy):
    from monai.data import MetaTensor
    from transformers.modeling_outputs import SequenceClassifierOutput

    one = torch.ones(2)
    meta = MetaTensor(one, affine=torch.eye(4) * 2, meta={"file": "a.nii"})
    ragged = collections.defaultdict(list, words=[["a"], ["b", "c"]], raw=np.array(["x", None]))
    values = [
        Pair(one, [one, "s"]),
        Box(one, ["w"]),
        SequenceClassifierOutput(logits=one),
        meta,
        ragged,
    ]
    got = echoed(strategy, *values, np.arange(6).reshape(2, 3).T, np.array(["ab", "c"]))
    assert [type(value) for value in got[:5]] == [type(value) for value in values]
    assert (
        got[0].right[1] == "s" and got[1].words == ["w"] and got[2].logits.equal(got[2]["logits"])
    )
    assert got[3].meta["file"] == "a.nii" and got[3].affine[0, 0] == 2
    assert got[4]["words"] == ragged["words"] and got[4]["words"] is not ragged["words"]
    assert (got[5].tolist(), got[6].tolist()) == ([[0, 3], [1, 4], [2, 5]], ["ab", "c"])
