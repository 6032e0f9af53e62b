"""One-hot, multi-hot and overlapping masks, against scikit-learn and MONAI."""

import pytest
from monai import metrics as monai
from pytest import approx
from sklearn import metrics as sk
from unit.metrics.test_masks import TYPES, overall, random, score, split

from evalkit import InputError
from evalkit.metrics import (
    Classification,
    Dice,
    SurfaceDistance,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("labels", [2, 4])
def test_several_labels_are_scikit_learns(path, dtype, labels):
    scores, target = random(2, 41, labels)
    output, target = scores > 0.5, target + scores > 1
    right = [
        sk.accuracy_score(target, output),
        *sk.precision_recall_fscore_support(target, output, average="macro")[:3],
        sk.jaccard_score(target, output, average="macro"),
    ]
    for given, threshold in ((output.to(dtype), None), (scores, 0.5)):
        build = lambda: Classification(labels, threshold=threshold)  # noqa: B023, E731
        got = score(build, *split(given, target.to(dtype), 1))
        assert list(overall(got).values()) == approx(right)
    with pytest.raises(InputError, match=r"not one-hot.*threshold="):
        score(lambda: Classification(labels), (scores, target))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("background", [False, True])
def test_overlapping_masks_are_monais(path, dtype, background):
    scores, noise = random(2, 3, 3, 6, 7, 8)
    output, target = scores > 0.5, scores + noise > 1
    options = {"include_background": background}
    right = {
        "dice": monai.compute_dice(output.float(), target.float(), **options),
        "hausdorff": monai.compute_hausdorff_distance(output, target, **options),
    }
    for kind, name in ((Dice, "dice"), (SurfaceDistance, "hausdorff")):
        for given, threshold in ((output.to(dtype), None), (scores, 0.5)):
            metric = kind(3, threshold=threshold, **options)
            metric.update(given, target.to(dtype))
            assert metric.compute()["per_class"][name] == approx(right[name].mean(0).tolist())
