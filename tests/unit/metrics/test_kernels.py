"""The paths agree on inputs that are large enough for every kernel."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn import metrics as sklearn

from evalkit import InputError
from evalkit.metrics import AUROC, Classification, SurfaceDistance
from evalkit.metrics.kernels import surface_numpy


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["planes", "rows", "channels last", "strided"])
def test_the_argmax_is_torchs_with_ties_signed_zeros_and_infinities(path, dtype, layout):
    values = torch.tensor([-math.inf, -2, -1, -0.0, 0.0, 1e-3, 1, math.inf])
    random = torch.Generator().manual_seed(0)
    picks = torch.randint(8, (3, 5, 60, 90), generator=random)
    scores = values[picks.minimum(picks.flip(0))].to(dtype)
    scores = {
        "planes": scores,
        "rows": scores.movedim(1, -1).reshape(-1, 5),
        "channels last": scores.contiguous(memory_format=torch.channels_last),
        "strided": scores[..., ::2],
    }[layout]
    (metric := Classification(5)).update(scores, scores.double().argmax(1))
    assert metric.compute()["accuracy"] == 1
    scores[-1, 2] = -math.nan
    with pytest.raises(InputError, match="NaN scores"):
        metric.update(scores, scores.double().argmax(1))
        metric.compute()


@pytest.mark.parametrize("classes", [2, 3, 4, 8, 9])
def test_the_last_plane_is_read_for_any_number_of_classes(path, classes):
    scores = torch.randint(3, (2, classes, 50, 50), generator=torch.manual_seed(0)).float()
    (metric := Classification(classes)).update(scores, target := scores.argmax(1))
    assert metric.compute()["accuracy"] == 1
    scores[1, -1, -1, -1] = math.nan
    with pytest.raises(InputError, match="NaN scores"):
        metric.update(scores, target)
        metric.compute()


@pytest.mark.parametrize(
    ("dtype", "ignore"), [(torch.uint8, 255), (torch.int64, -100), (torch.int16, 0)]
)
def test_counts(path, dtype, ignore):
    random = torch.Generator().manual_seed(0)
    pair = torch.randint(8, (2, 70_001), generator=random)
    guess, truth = pair.masked_fill(pair == 7, ignore).to(dtype)
    (metric := Classification(7, ignore)).update(guess, truth)
    kept, labels = truth != ignore, [it for it in range(7) if it != ignore]
    expected = sklearn.jaccard_score(truth[kept], guess[kept], labels=labels, average="macro")
    assert metric.compute()["iou"] == pytest.approx(expected, abs=1e-12)
    truth[-1] = 7
    with pytest.raises(InputError, match="target holds the label 7"):
        metric.update(guess, truth)
        metric.compute()


def test_auroc_with_many_ties(path):
    random = np.random.default_rng(0)
    scores = random.normal(size=70_000).round(2).astype("f4")
    truth = random.normal(size=70_000) < scores
    (metric := AUROC()).update(scores, truth)
    assert metric.compute() == pytest.approx(sklearn.roc_auc_score(truth, scores), abs=1e-12)


@pytest.mark.parametrize("share", [0, 0.02, 1])
@pytest.mark.parametrize("length", [2**16, 2**16 + 1, 2**16 + 7])
def test_a_surfaces_voxels_are_found_up_to_the_last(path, length, share):
    mask = np.random.default_rng(0).random(length) < share
    for mask[-1] in (False, True):
        np.testing.assert_equal(surface_numpy._where_set(mask), np.flatnonzero(mask))


def test_a_prediction_of_noise(path):
    spacing, truth = (1.0, 0.7, 2.0), np.zeros((1, 44, 44, 44), int)
    truth[:, 2:9, 3:8, 1:7] = 1
    noise = np.random.default_rng(0).integers(2, size=truth.shape)
    ours, theirs = (it[0] > ndimage.binary_erosion(it[0]) for it in (noise, truth))
    far = ndimage.distance_transform_edt(~theirs, spacing)[ours]
    (metric := SurfaceDistance(2, spacing)).update(noise, truth)
    assert metric.compute()["hd95"] == pytest.approx(np.quantile(far, 0.95))
