"""scikit-learn's handwritten digits: a job so light that any worker costs more than it saves."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evalkit.metrics import Classification, Mean
from evalkit.workloads.workload import Workload, fitted, packaged

_FITTED_ON = 900


def _network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 10)),
    )


def load(samples: int = 897, batch_size: int = 128) -> Workload:
    """Up to 897 digits that the model has not seen."""
    rows = torch.from_numpy(
        np.loadtxt(packaged("scikit-learn", "data/digits.csv.gz"), delimiter=",")
    )
    images, labels = rows[:, :-1].float().view(-1, 1, 8, 8) / 16, rows[:, -1].long()

    def loss(model: nn.Module) -> torch.Tensor:
        chosen = torch.randint(_FITTED_ON, (64,))
        return nn.functional.cross_entropy(model(images[chosen]), labels[chosen])

    unseen = slice(_FITTED_ON, _FITTED_ON + samples)
    loader = DataLoader(TensorDataset(images[unseen], labels[unseen]), batch_size)
    metrics = {"digits": Classification(10), "loss": Mean(nn.functional.cross_entropy)}
    return Workload(fitted("digits-1", _network, 120, loss), loader, metrics)
