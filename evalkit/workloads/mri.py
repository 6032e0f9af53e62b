"""Grey and white matter in patches of a real brain MRI, the MNI152 template that nilearn ships.

The truth is the template's automatic tissue maps. The model is fitted on the back of the head and
scored on the rest.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evalkit.base.checks import require
from evalkit.metrics import Dice, SurfaceDistance
from evalkit.workloads.workload import Workload, fitted, packaged

CLASSES = 3  # background, grey matter, white matter
_FITTED_BELOW = 64  # along the back-to-front axis


class ScipyHausdorff:
    """The Hausdorff distance the usual way: two distance transforms for each case and class."""

    def __init__(self) -> None:
        self.cases: list[float] = []

    def reset(self) -> None:
        self.cases = []

    def update(self, output: torch.Tensor, target: torch.Tensor) -> None:
        for guess, truth in zip(output.numpy().argmax(1), target.numpy(), strict=True):
            labels = [label for label in range(1, CLASSES) if (truth == label).any()]
            if labels:
                self.cases.append(
                    float(np.mean([_hausdorff(guess == n, truth == n) for n in labels]))
                )

    def merge(self, other: "ScipyHausdorff") -> None:
        self.cases += other.cases

    def compute(self) -> float:
        return math.fsum(self.cases) / len(self.cases) if self.cases else math.nan


def _hausdorff(first: NDArray[Any], second: NDArray[Any]) -> float:
    if not first.any():
        return math.inf
    ours, theirs = (mask ^ ndimage.binary_erosion(mask) for mask in (first, second))
    there = ndimage.distance_transform_edt(~theirs)[ours]
    back = ndimage.distance_transform_edt(~ours)[theirs]
    return max(there.max(), back.max())


class BuiltIn(SurfaceDistance):
    """The same number from evalkit's own metric."""

    def compute(self) -> Any:
        return super().compute()["hausdorff"]


@functools.cache
def _volumes() -> tuple[torch.Tensor, torch.Tensor]:
    nibabel = require("nibabel", "demo")
    files = [
        packaged("nilearn", f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz")
        for kind in ("t1", "gm", "wm")
    ]
    image, grey, white = (nibabel.load(file).get_fdata(dtype=np.float32) for file in files)
    image, grey, white = (volume / volume.max() for volume in (image, grey, white))
    labels = np.where(grey + white < 0.5, 0, np.where(grey >= white, 1, 2)).astype(np.uint8)
    return torch.from_numpy(image * 4 - 2).contiguous(), torch.from_numpy(labels).contiguous()


def _patches(size: int, stride: int, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """The cubes of that part of the head which hold a fair share of both tissues."""
    image, labels = (volume[:, part] for volume in _volumes())
    corners = itertools.product(*(range(0, length - size + 1, stride) for length in labels.shape))
    cubes = [tuple(slice(start, start + size) for start in corner) for corner in corners]
    array = labels.numpy()
    cubes = [cube for cube in cubes if min((array[cube] == n).mean() for n in (1, 2)) > 0.1]
    return torch.stack([image[c] for c in cubes])[:, None], torch.stack([labels[c] for c in cubes])


def _network() -> nn.Module:
    return nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, CLASSES, 1))


def metrics(*, built_in: bool) -> dict[str, Any]:
    return {"dice": Dice(CLASSES), "hausdorff": BuiltIn(CLASSES) if built_in else ScipyHausdorff()}


def load(patches: int = 24, batch_size: int = 2, *, built_in: bool = False) -> Workload:
    """Up to 60 cubes of 48 voxels, scored with Dice and the Hausdorff distance."""
    examples = functools.cache(lambda: _patches(16, 12, slice(0, _FITTED_BELOW)))

    def loss(model: nn.Module) -> torch.Tensor:
        images, labels = examples()
        chosen = torch.randint(len(images), (6,))
        return nn.functional.cross_entropy(model(images[chosen]), labels[chosen].long())

    images, labels = _patches(48, 28, slice(_FITTED_BELOW, None))
    loader = DataLoader(
        TensorDataset(images[:patches].clone(), labels[:patches].clone()), batch_size
    )
    return Workload(fitted("mri-1", _network, 150, loss), loader, metrics(built_in=built_in))
