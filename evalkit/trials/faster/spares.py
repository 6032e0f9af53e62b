"""Keeps an output or a batch on the host, and gives copies that lie in memory as it did.

Kernels are chosen by strides and alignment, so an equal value in another layout rounds differently.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.batches.packing import Packed, copy_on_the_host
from evalkit.batches.padding import first_tensors

_ALIGNED = 64  # elements
_WIDEST = 16  # times its own bytes


class _Form(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0
    device: torch.device | None = None


class Spare:
    def __init__(self, packed: Packed) -> None:
        self._forms = [*map(_form_of, packed.arrays)]
        self._packed, self.nbytes = packed.map(copy_on_the_host), packed.nbytes

    @property
    def is_scattered(self) -> bool:
        """Whether it has narrow views of large arrays, which are slow to lay out again."""
        pairs = zip(self._packed.arrays, self._forms, strict=True)
        spans = (
            sum(_reaches(it, form)) * (it.itemsize if form.device else 1) for it, form in pairs
        )
        return sum(spans) > _WIDEST * self.nbytes

    def copy(self) -> Any:
        """The caller may write to it."""
        forms = iter(self._forms)
        return self._packed.map(lambda it: _laid_out(it, next(forms))).unpack()[0]


def has_extras(value: Any) -> bool:
    """Whether a tensor in it has gradients on, or attributes of its own. A copy would lack them."""
    return any(
        it.requires_grad or (type(it) is torch.Tensor and vars(it)) for it in first_tensors(value)
    )


def _form_of(array: Any) -> _Form:
    if isinstance(array, np.ndarray):
        return _Form(array.strides)
    return _Form(array.stride(), array.storage_offset() % _ALIGNED, array.device)


def _reaches(values: Any, form: _Form) -> list[int]:
    """From the first element to the last, along each axis."""
    return [max(size - 1, 0) * it for size, it in zip(values.shape, form.strides, strict=True)]


def _laid_out(values: Any, form: _Form) -> Any:
    span = sum(map(abs, reaches := _reaches(values, form)))
    if isinstance(values, np.ndarray):
        block = np.zeros(span + values.itemsize, np.uint8)
        start = -sum(min(it, 0) for it in reaches)
        array: Any = np.ndarray(values.shape, values.dtype, block, start, form.strides)
        array[...] = values
        return array
    size = form.offset + span + 1
    make = torch.zeros if size > values.numel() else torch.empty  # gaps are saved with a tensor
    tensor = make(size, dtype=values.dtype, device=form.device)
    tensor = tensor.as_strided(values.shape, form.strides, form.offset)
    once = tuple(slice(None if it else 1) for it in form.strides)  # of an axis that is expanded
    tensor[once] = values[once]
    return tensor
