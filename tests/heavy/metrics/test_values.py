"""Scores stay exact over many values."""

import numpy as np
import pytest
import torch
from pytest import approx
from unit.metrics.test_values import score

from evalkit import InputError
from evalkit.metrics import (
    Classification,
    Dice,
    Mean,
)

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_widened_before_they_are_summed(dtype):
    ones = torch.ones(3000, dtype=dtype)
    assert score(Mean(lambda output, _: output.mean()), ones, ones, 1) == 1.0


def test_counts_past_float32_and_narrow_labels_are_exact():
    labels = torch.full((2**24 + 1,), 199, dtype=torch.uint8)
    assert score(Classification(200), labels, labels)["per_class"]["support"][199] == 2**24 + 1
    narrow = np.array([[100, 127, 3]], np.int8)
    assert score(Dice(128), narrow, narrow.astype(np.uint16)[:, ::-1])["dice"] == approx(1 / 3)


@pytest.mark.parametrize(("classes", "ignore"), [(90, None), (91, None), (31, 255), (60, -100)])
def test_noisy_labels_are_counted_exactly_on_both_sides_of_int16(classes, ignore):
    rng = np.random.default_rng(0)
    output, target = rng.integers(classes, size=(2, 2**20 + 3))
    if ignore is not None:
        target[::7] = ignore
    kept = target != ignore
    result = score(Classification(classes, ignore), output, target.astype(np.int16))
    assert result["per_class"]["support"] == np.bincount(target[kept]).tolist()
    assert result["accuracy"] == (output == target).sum() / kept.sum()
    target[5] = 2**16 + 1  # which narrowing alone would turn into 1
    with pytest.raises(InputError, match="label 65537"):
        score(Classification(classes, ignore), output, target)
