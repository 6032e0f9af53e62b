"""Labels that are out of range: how they are marked, remembered on a device, and reported."""

from typing import Any

import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError

NAN_LABEL = -(2**31)  # what the label of a NaN score, or of a fractional target, becomes


def label_error(side: str, label: int, classes: int) -> InputError:
    if label == NAN_LABEL and side == "output":
        return InputError("The output holds NaN scores. Find out why the model gives them.")
    if label == NAN_LABEL:
        return InputError("The target holds NaN or a fraction. It must hold whole class labels.")
    return InputError(
        f"The {side} holds the label {label}, which is out of range for {classes} classes "
        f"(0 to {classes - 1}). Check num_classes, and what marks an ignored label."
    )


def check_labels(side: str, labels: NDArray[Any], classes: int) -> None:
    """Raises for the worst label of the "output" or the "target", if any is out of range."""
    low = 0 if labels.dtype.kind == "u" else int(labels.min(initial=0))
    _check_range(side, low, int(labels.max(initial=0)), classes)


def _check_range(side: str, low: int, high: int, classes: int) -> None:
    if low < 0 or high >= classes:
        raise label_error(side, low if low < 0 else high, classes)


class LabelFaults:
    """Remembers a bad label on the device, to be raised by `compute`: asking sooner would sync."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._extremes: dict[torch.device, torch.Tensor] = {}

    def note(self, predicted: torch.Tensor, truth: torch.Tensor) -> None:
        if not truth.numel():
            return
        extremes = torch.stack([x.long() for side in (predicted, truth) for x in side.aminmax()])
        extremes[::2].bitwise_not_()  # so that one maximum keeps the lowest and the highest
        known = self._extremes.get(truth.device, extremes)
        self._extremes[truth.device] = torch.maximum(known, extremes)

    def merge(self, other: "LabelFaults") -> None:
        other.check()

    def check(self) -> None:
        for extremes in self._extremes.values():
            for side, (flipped, high) in zip(
                ("output", "target"), extremes.view(2, 2).tolist(), strict=True
            ):
                _check_range(side, ~flipped, high, self._classes)
