"""`subset`, `time_limit` and `intervals`."""

import pytest
from torch.utils.data import DataLoader

from evalkit import evaluate
from evalkit.metrics import Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")


def numbers(count, size=8, **options):
    return DataLoader([(float(it), it) for it in range(count)], size, **options)


def flat(batches):
    return sorted(it for batch in batches for it in batch)


SEEN = {"seen": PerBatch(lambda _, target: target.tolist(), flat), "mean": Mean(lambda x, _: x)}


@pytest.mark.parametrize("strategy", ["serial", "thread"])
@pytest.mark.parametrize("options", [{}, {"subset": 0.5, "ids": lambda batch: batch[1]}])
def test_after_ctrl_c_the_score_and_the_profile_so_far_can_be_had(strategy, options):
    def model(inputs):
        if len(seen) >= 24:
            raise KeyboardInterrupt
        seen.extend(inputs.long().tolist())
        return inputs

    seen = []
    with pytest.raises(KeyboardInterrupt) as caught:
        evaluate(model, numbers(320), SEEN, strategy=strategy, **options)
    result = caught.value.result
    assert result.metrics["seen"] == sorted(seen) and not result.complete
    assert result.profile.seconds["predict"] > 0 and "partial" in caught.value.__notes__[0]
    assert not options or result.cases.id.tolist() == sorted(seen)
