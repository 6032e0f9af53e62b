"""Running sums that stay on the device that their terms come from."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Sum:
    """An int64 or float64 sum. Without float64, a float32 sum and its rounding error."""

    def __init__(self) -> None:
        self._host: Any = 0
        self._on_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor | None]] = {}

    @staticmethod
    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(widest_float(tensor.device))

    def add(self, term: torch.Tensor | NDArray[Any] | float) -> None:
        if not isinstance(term, torch.Tensor):
            self._host = self._host + term
            return
        total, lost = self._on_device.get(term.device, (None, None))
        if total is None:
            total = term.clone()
        elif term.dtype == torch.float32:  # Knuth's two-sum
            before, total = total, total + term
            added = total - before
            error = ((before - (total - added)) + (term - added)).nan_to_num(0.0, 0.0, 0.0)
            lost = error if lost is None else lost + error
        else:
            total = total + term
        self._on_device[term.device] = total, lost

    def read(self) -> NDArray[Any]:
        """The sum, on the host. This is the only step that waits for a device."""
        parts = [part for pair in self._on_device.values() for part in pair if part is not None]
        wide = [part.cpu().double() if part.is_floating_point() else part.cpu() for part in parts]
        return np.asarray(sum((part.numpy() for part in wide), self._host))

    def merge(self, other: "Sum") -> None:
        self._host = self._host + other.read()
