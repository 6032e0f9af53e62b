"""Metrics that hold something after `reset()`, and metrics that take keywords."""

import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance

from evalkit import AsyncEvaluator

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = torch.tensor([[-1.0], [1.0]])


class OneFeature(torch.nn.Identity):
    num_features = 1


def fid(real=IMAGES, keep=True):
    metric = FrechetInceptionDistance(OneFeature(), reset_real_features=not keep)
    if real is not None:
        metric.update(real, real=True)
    return metric


def test_real_statistics_from_the_first_epoch_are_kept(strategy):
    with AsyncEvaluator({"fid": fid(real=None)}, strategy=strategy, workers=2) as pool:
        pool.update(IMAGES, real=True)
        for _ in range(2):
            for _ in range(6):
                pool.update(IMAGES, real=False)
            assert pool.compute()["fid"].item() == pytest.approx(0.1367, abs=1e-4)
            pool.reset()
