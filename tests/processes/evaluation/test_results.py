"""`cases`, `versus`, and saved results."""

import monai
import numpy as np
import pytest
import torch
from helpers import STRATEGIES
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader
from unit.evaluation.test_results import masks

from evalkit import InputError, Settings, evaluate
from evalkit.metrics import Apply, Dice, SurfaceDistance

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")
IDS = {"ids": lambda batch: batch[2], "truth": lambda batch: batch[1]}


def same(inputs):
    return inputs


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        *((masks(), {"strategy": it}) for it in STRATEGIES),
        (masks(shuffle=True), {}),
        (masks(), {"intervals": True}),
        (masks(), {"settings": Settings(sort_by=lambda it: it[0].sum())}),
        (list(masks()), {"subset": 1.0}),
    ],
)
def test_cases_are_monais_in_the_datas_order(loader, options):
    metrics = {"overlap": Dice(3), "surface": Apply(lambda *it: it, SurfaceDistance(3))}
    cases = evaluate(same, loader, metrics, **IDS, **options).cases
    output, truth, ids = next(iter(DataLoader(masks().dataset, 30)))
    pair = [one_hot(it).movedim(-1, 1) for it in (output, truth)]
    dice = monai.metrics.compute_dice(*pair, include_background=False)
    assert cases.id.tolist() == list(ids)
    np.testing.assert_allclose(cases[["dice_1", "dice_2"]], dice, rtol=1e-6)
    np.testing.assert_allclose(cases.dice, dice.mean(1), rtol=1e-6)
    assert cases.nsmallest(1, "dice").index[0] == dice.mean(1).nan_to_num(9).argmin()
    far = monai.metrics.compute_hausdorff_distance(*(it[4:] for it in pair))
    np.testing.assert_allclose(cases.hausdorff[4:], far.mean(1), rtol=1e-6)


@pytest.mark.parametrize("strategy", ["serial", "process"])
def test_a_spacing_for_each_case(strategy):
    output, truth = torch.zeros(2, 1, 6, 6, 6).long(), torch.zeros(2, 1, 6, 6, 6).long()
    output[..., 1, 1, 1] = truth[..., 4, 1, 1] = 1
    spacings = [(3.0, 1.0, 1.0), (0.5, 2.0, 2.0)]
    affines = [torch.tensor([*it, 1]).diag() for it in spacings]
    rows = [(output[at], monai.data.MetaTensor(truth[at], affines[at]), at) for at in range(2)]

    def distances(metric, **options):
        loader, options = monai.data.DataLoader(rows, batch_size=2), IDS | options
        return evaluate(same, loader, {"it": metric}, strategy=strategy, **options).cases.hausdorff

    assert distances(SurfaceDistance(2, "affine")).tolist() == [9, 1.5]
    by_hand = Apply(lambda output, pair: (output, *pair), SurfaceDistance(2))
    collated = torch.utils.data.default_collate(spacings)
    assert distances(by_hand, truth=lambda batch: (batch[1], collated)).tolist() == [9, 1.5]
    assert distances(SurfaceDistance(2)).tolist() == [9, 1.5]
    with pytest.raises(InputError, match="needs a MetaTensor"):
        SurfaceDistance(2, "affine").update(output, truth)
    with pytest.raises(InputError, match=r"shaped \(2, 3\)"):
        SurfaceDistance(2).update(output, truth, spacing=[1, 2])
