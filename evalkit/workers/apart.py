"""Keeps a value's arrays out of its pickle, so that they can travel by a faster route."""

import ctypes
import pickle
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from evalkit.batches.packing import dense, is_plain, outside_inference
from evalkit.workers.unpickling import plain_tensor, same

SMALL = 4096  # bytes; a smaller array on the CPU stays in the pickle

Bytes: TypeAlias = np.ndarray[Any, Any] | torch.Tensor  # flat uint8; a tensor only on a device


class Apart:
    """Collects `arrays`, which are the live memory. `pickling.loads` needs them in this order.

    Args:
        device: Where all that is on an accelerator arrives.
        substitutes: What to send in place of an object, by the object's id.
    """

    def __init__(self, device: torch.device, substitutes: Mapping[int, Any] | None = None) -> None:
        self.arrays: list[Bytes] = []
        self._device, self._substitutes = device, substitutes or {}
        self._on_device: dict[int, tuple[pickle.PickleBuffer, torch.Tensor]] = {}

    def stays_inside(self, buffer: pickle.PickleBuffer) -> bool:
        """Pickle asks this of each buffer, also those of NumPy, pandas and Arrow."""
        if id(buffer) in self._on_device:
            self.arrays.append(self._on_device[id(buffer)][1])
        elif buffer.raw().nbytes >= SMALL:
            self.arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        else:
            return True
        return False

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        if id(value) in self._substitutes:
            return same, (self._substitutes[id(value)],)
        if type(value) is torch.device and value.type not in ("cpu", "meta"):
            return torch.device, (str(self._device),)
        if type(value) is torch.Tensor and is_plain(value) and value.numel():
            return self._reduce_tensor(value)
        if type(value) is np.memmap and (place := _place_in_its_file(value)):
            return np.memmap, place
        return None

    def _reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Its dimensions keep their order in memory, as under channels_last."""
        if tensor.is_cpu and tensor.nbytes < SMALL and not tensor.requires_grad:
            values = dense(tensor)  # the quick way, as a dataset may have a million of these
            data = bytearray(ctypes.string_at(values.data_ptr(), values.nbytes))
            return plain_tensor, (data, tensor.dtype, tuple(tensor.shape))
        values, order = tensor.detach(), None
        if not values.is_contiguous():
            order = sorted(range(values.ndim), key=values.stride, reverse=True)
            values = values.permute(order)
        flat = dense(values).as_strided((values.numel(),), (1,)).view(torch.uint8)
        buffer = pickle.PickleBuffer(flat.numpy().data if flat.is_cpu else bytearray())
        if not flat.is_cpu:
            self._on_device[id(buffer)] = buffer, flat
        learns = tensor.requires_grad and tensor.is_leaf
        device = "cpu" if flat.is_cpu else str(self._device)
        return _tensor, (buffer, values.dtype, tuple(values.shape), order, device, learns)


def _place_in_its_file(array: Any) -> tuple[Any, ...] | None:
    """For a whole, read-only map of a file, which may be larger than the memory."""
    if array.mode != "r" or array.filename is None or isinstance(array.base, np.ndarray):
        return None
    order = "C" if array.flags.c_contiguous else "F"
    return array.filename, array.dtype, "r", array.offset, array.shape, order


def _tensor(
    data: Any, dtype: torch.dtype, shape: Any, order: list[int] | None, device: str, learns: bool
) -> torch.Tensor:
    with outside_inference():
        tensor = torch.frombuffer(data, dtype=dtype).view(shape).to(device)
        if order is not None:
            tensor = tensor.permute(np.argsort(order).tolist())
        return tensor.detach().requires_grad_(learns)
