"""The kernel that takes the argmax and counts in one pass."""

import math

import numpy as np
import pytest
import torch

from evalkit import InputError
from evalkit.metrics import Classification, Dice
from evalkit.metrics.kernels import argmax


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("metric", [Classification(5, 255), Classification(5, 0), Dice(5)])
def test_scores_are_counted_in_one_pass_as_their_labels_would_be(
    monkeypatch, dtype, layout, metric
):
    random = torch.Generator().manual_seed(0)
    scores = torch.randn(3, 5, 121, 131, generator=random).to(dtype, memory_format=layout)
    truth = torch.randint(5, (3, 1, 121, 131), generator=random, dtype=torch.uint8)
    if (ignore := getattr(metric, "ignore_index", None)) is not None:
        truth[1, 0, 7], scores[1, 3, 7] = ignore, math.nan
    metric.reset()
    metric.update(scores.float().argmax(1), truth)
    expected = metric.compute()
    metric.reset()
    with monkeypatch.context() as patch:
        patch.delattr(argmax, "of_tensor")
        metric.update(scores, truth)
    np.testing.assert_equal(metric.compute(), expected)
    truth[-1, 0, -1, -1] = 5
    with pytest.raises(InputError, match="target holds the label 5"):
        metric.update(scores, truth)
