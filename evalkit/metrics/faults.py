"""Labels that are out of range: how they are marked, remembered on a device, and reported."""

from typing import Any

import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError
from evalkit.metrics.sums import Sum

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


class Strays:
    """Remembers a value that is no valid label, on its device, so that an error can name it."""

    def __init__(self) -> None:
        self._found: dict[torch.device, torch.Tensor] = {}  # 0, which is valid, or a stray

    def note(self, values: torch.Tensor, is_stray: torch.Tensor) -> None:
        new = Sum.widen(first_where(values, is_stray))
        known = self._found.get(new.device, new)
        self._found[new.device] = torch.where(known == 0, new, known)

    def merge(self, other: "Strays") -> None:
        if (stray := other.first()) is not None:
            self._found = {
                torch.device("cpu"): torch.tensor(stray, dtype=torch.float64, device="cpu")
            }

    def first(self) -> float | None:
        return next((value for it in self._found.values() if (value := it.item())), None)


def first_where(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The first of the values in the mask, or 0. It does not wait for a device."""
    if not values.numel():
        return values.new_zeros(())
    found, at = mask.reshape(-1).to(torch.uint8).max(0)
    return values.reshape(-1).gather(0, at[None])[0].masked_fill(found == 0, 0)


def not_binary(labels: Any) -> Any:
    return (labels != 0) & (labels != 1)


def binary_error(label: float) -> InputError:
    return InputError(
        f"The target holds the label {label:.12g}. It must hold only 0 and 1. If that "
        "label marks a missing one, leave those out with Apply(fn, metric)."
    )
