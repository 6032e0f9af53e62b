"""The built-ins against scikit-learn and MONAI, and the contract that they all keep."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage
from sklearn import metrics as sk

from evalkit.metrics import (
    AUROC,
    AveragePrecision,
    Classification,
    Dice,
    SurfaceDistance,
)

pytestmark = pytest.mark.filterwarnings("ignore")
quick = settings(max_examples=30, suppress_health_check=list(HealthCheck))
seeds = st.integers(0, 10**6)


def blobs(rng, shape, classes, smooth):
    noise = rng.normal(size=(classes, *shape))
    return ndimage.gaussian_filter(noise, (0, 0, *[smooth] * (len(shape) - 1))).argmax(0)


@quick
@given(
    seeds,
    st.sampled_from([2, 5, 19, 300]),
    st.sampled_from([(7,), (3, 5), (2, 70, 70)]),
    st.sampled_from([None, 0, -100, 255]),
    st.sampled_from([0, 9]),
)
def test_classification_is_scikit_learns(path, seed, classes, shape, ignore, smooth):
    rng = np.random.default_rng(seed)
    scores = ndimage.gaussian_filter(
        rng.normal(size=(shape[0], classes, *shape[1:])), (0, 0, *[smooth] * (len(shape) - 1))
    )
    target = blobs(rng, shape, classes, smooth)
    if ignore is not None:
        target[1:2] = ignore
    keep = target != ignore
    if not keep.any():
        return
    metric = Classification(classes, ignore_index=ignore)
    metric.update(scores, target)
    result, truth, guess = metric.compute(), target[keep], scores.argmax(1)[keep]
    options = {
        "labels": sorted({*truth, *guess} - {ignore}),
        "average": "macro",
        "zero_division": 0,
    }
    expected = [
        *sk.precision_recall_fscore_support(truth, guess, **options)[:3],
        sk.jaccard_score(truth, guess, **options),
    ]
    assert [result[key] for key in ("precision", "recall", "f1", "iou")] == approx(
        expected, abs=1e-12
    )
    assert result["accuracy"] == approx(sk.accuracy_score(truth, guess), abs=1e-12)


@quick
@given(
    seeds,
    st.sampled_from([2, 50, 30_000]),
    st.sampled_from([0, 2, 9]),
    st.sampled_from([0.1, 0.5, 0.9]),
    st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
)
def test_ranking_is_scikit_learns(path, seed, size, decimals, share, dtype):
    rng = np.random.default_rng(seed)
    labels = np.r_[0, 1, rng.random(size) < share]
    scores = torch.from_numpy((rng.normal(size=len(labels)) + labels).round(decimals)).to(dtype)
    for metric, reference in (
        (AUROC(), sk.roc_auc_score),
        (AveragePrecision(), sk.average_precision_score),
    ):
        metric.update(scores[:3], labels[:3])
        metric.update(scores[3:, None], labels[3:])
        assert metric.compute() == approx(reference(labels, scores.double()), abs=1e-12)


@quick
@given(
    seeds,
    st.sampled_from([2, 3, 10]),
    st.sampled_from([(2, 40, 90), (2, 30, 20, 34)]),
    st.sampled_from([1, 6]),
    st.booleans(),
)
def test_dice_and_distances_are_monais(path, seed, classes, shape, smooth, spaced):
    from monai import metrics as monai

    rng = np.random.default_rng(seed)
    output, target = (blobs(rng, shape, classes, smooth) for _ in range(2))
    for label in range(1, classes):  # no class is missed, and some stray far
        output[(slice(None), label, *[0] * (len(shape) - 2))] = label
    spacing = rng.uniform(0.3, 3, len(shape) - 1).tolist() if spaced else None
    hot = [
        torch.nn.functional.one_hot(torch.from_numpy(x), classes).movedim(-1, 1)
        for x in (output, target)
    ]
    absent = hot[1].flatten(2).sum(2)[:, 1:] == 0
    expected = {
        "dice": monai.compute_dice(*hot, include_background=False),
        "iou": monai.compute_iou(*hot, include_background=False),
        "hausdorff": monai.compute_hausdorff_distance(*hot, spacing=spacing),
        "hd95": monai.compute_hausdorff_distance(*hot, percentile=95, spacing=spacing),
        "assd": monai.compute_average_surface_distance(*hot, symmetric=True, spacing=spacing),
    }
    for metric in (Dice(classes), SurfaceDistance(classes, spacing)):
        metric.update(output, target)
        result = metric.compute()
        for key in result.keys() & expected.keys():
            table = expected[key].masked_fill(absent, np.nan)
            assert result[key] == approx(table.nanmean(1).nanmean().item(), rel=1e-4, nan_ok=True)
            assert result["per_class"][key] == approx(
                table.nanmean(0).tolist(), rel=1e-4, nan_ok=True
            )
