"""Short hashes of values, which are equal in every process for equal values.

A pickle would not do, because equal values need not pickle alike. Large values are read at evenly
spaced points, so a fingerprint is quick, and can miss a small difference. A `checksum` reads all,
and a `digest` is long enough to stand for the value.
"""

import itertools
import os
import zlib
from collections.abc import Iterable, Mapping, Set
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from evalkit.batches.packing import dense, is_array, is_plain
from evalkit.batches.walking import children, leaves

# The most elements to read from one array.
_ELEMENTS = 4096
# The most items to read from a long container, and from one inside it.
_ITEMS, _INNER_ITEMS = 256, 32
_MOST_VALUES, _DEEPEST = 50_000, 12
_ROW_ELEMENTS = 64
_MOST_ON_DISK = 4 << 20  # bytes


class Fingerprint:
    """The hash of a value and its attributes, and the lengths of the collections in it."""

    def __init__(self, value: Any, *, read_devices: bool = True) -> None:
        self.hash = 0
        self.complete = True  # False if a part could not be read
        self.lengths: set[int] = set()
        self._read_devices = read_devices  # which makes the host wait for them
        self._budget = _MOST_VALUES
        self._add(value, _ITEMS, _DEEPEST)

    def _write(self, data: object) -> None:
        self.hash = zlib.crc32(data if isinstance(data, bytes) else ascii(data).encode(), self.hash)

    def _add(self, value: Any, most: int, depth: int) -> None:
        self._budget -= 1
        if self._budget < 0 or not depth:
            self.complete = False
            return
        if isinstance(value, torch.Tensor | np.ndarray):
            self._add_array(value, most, depth)
        elif isinstance(value, int | float) and abs(value) < 2**53:
            self._write(float(value))
        elif isinstance(value, Number | str | bytes | os.PathLike | None):
            self._write(value)
        elif isinstance(value, range):
            self.lengths.add(len(value))
            self._write(value)
        elif isinstance(value, Set):  # its order differs between processes
            self._write(len(value))
        elif (inside := children(value)) is not None:
            self.lengths.add(count := len(value))
            self._write(count)
            for key, child in itertools.islice(inside, 0, None, -(-count // most) or 1):
                if isinstance(value, Mapping):
                    self._add(key, most, depth - 1)
                self._add(child, _INNER_ITEMS if count > _INNER_ITEMS else most, depth - 1)
        elif hasattr(type(value), "__array_interface__"):  # an image from PIL, for one
            self._add_array(np.asarray(value), most, depth)
        elif hasattr(value, "__dict__") and not isinstance(value, type | FunctionType | ModuleType):
            for attribute in list(vars(value).values()):
                self._add(attribute, most, depth - 1)
        else:
            self.complete = False

    def _add_array(self, array: Any, most: int, depth: int) -> None:
        on_disk = isinstance(array, np.memmap) and array.nbytes > _MOST_ON_DISK
        if on_disk or not _is_dense(array):
            self._write(getattr(array, "filename", None))
            self.complete = False
            return
        self.lengths.update(array.shape[:1])
        self._write(tuple(array.shape))
        size = int(np.prod(array.shape))
        points = np.arange(0, size, size // _ELEMENTS | 1)
        if isinstance(array, np.ndarray):
            if array.dtype.hasobject:
                self._add(array.flat[points].tolist(), most, depth - 1)
            else:
                self._write(array.flat[points].tobytes())
        elif array.is_cpu or self._read_devices:
            flat = array.detach().as_subclass(torch.Tensor).reshape(-1)[:: size // _ELEMENTS | 1]
            self._write(_as_numbers(flat.cpu()).tobytes())


def fingerprint(value: Any, *, read_devices: bool = True) -> int:
    return Fingerprint(value, read_devices=read_devices).hash


def checksum(array: Any) -> tuple[str, tuple[int, ...], int]:
    """An array's type and shape, and a hash of every element, whichever device it is on."""
    if isinstance(array, np.ndarray):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return str(array.dtype), array.shape, zlib.crc32(data.data)
    if torch.nn.parameter.is_lazy(array):
        return str(array.dtype), (), 0
    tensor = array.detach().as_subclass(torch.Tensor) if type(array) is not torch.Tensor else array
    if tensor.is_nested:
        parts = [checksum(part) for part in tensor.unbind()]
    elif tensor.is_meta or not tensor.numel():
        return str(tensor.dtype), tuple(tensor.shape), 0
    elif tensor.is_quantized:
        parts = [checksum(tensor.dequantize())]
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        parts = [checksum(sparse.indices()), checksum(sparse.values())]
    else:
        flat = dense(tensor.detach().cpu()).as_strided((tensor.numel(),), (1,))
        data = flat.view(torch.uint8).numpy()
        return str(tensor.dtype), tuple(tensor.shape), zlib.crc32(data.data)
    return str(tensor.dtype), (), zlib.crc32(ascii(parts).encode())


def digest(parts: Iterable[Any]) -> bytes:
    """Of arrays, bytes and texts, by all of their content. Other things count by identity."""
    hashed = xxhash.xxh3_128()
    for part in parts:
        if is_array(part):
            hashed.update(_layout_of(part).encode())
            hashed.update(_content_of(part))
        else:
            hashed.update(part if type(part) is bytes else ascii(_name_of(part)).encode())
    return hashed.digest()


def _name_of(part: Any) -> object:
    return part if type(part) is str else id(part)


def _layout_of(array: Any) -> str:
    if isinstance(array, np.ndarray):
        return repr((array.dtype, array.shape, array.strides))
    return repr(
        (array.dtype, array.device, (array.shape, array.stride()) if is_plain(array) else 0)
    )


def _content_of(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    if not (is_plain(array) and array.numel()):
        return repr(checksum(array)).encode()
    in_memory = array.permute(array.dim_order()) if not array.is_contiguous() else array
    flat = dense(in_memory).as_strided((array.numel(),), (1,)).view(torch.uint8)
    return (flat if flat.is_cpu else margins_of(flat).cpu()).numpy().data


def margins_of(data: torch.Tensor, width: int = 4096) -> torch.Tensor:
    """The exact sums of the rows and columns of some bytes, so that few have to leave a GPU."""
    whole = len(data) // width * width
    blocks = (it.view(-1, width) for it in data[:whole].split(width * 4096))
    sums = [it.sum(axis, dtype=torch.int32) for it in blocks for axis in (0, 1)]
    return torch.cat([*sums, data[whole:].int()])


def field_fingerprints(value: Any, *, read_devices: bool = True) -> dict[str, int | None]:
    """One for each field of a sample or a batch, or None for a field that cannot be read."""
    inside = children(value)
    if inside is None and hasattr(value, "__dict__") and not hasattr(value, "__array_interface__"):
        inside = None if torch.is_tensor(value) else vars(value).items()
    fields = list(itertools.islice(inside or (), _INNER_ITEMS + 1))
    if not 0 < len(fields) <= _INNER_ITEMS:
        fields = [("", value)]
    prints = {str(name): Fingerprint(it, read_devices=read_devices) for name, it in fields}
    return {name: it.hash if it.complete else None for name, it in prints.items()}


def sample_fingerprints(batch: Any) -> list[int] | None:
    """One for each sample, whatever batch it is in. None unless CPU arrays hold the samples."""
    found = list(leaves(batch))
    arrays = [leaf for _, leaf in found if isinstance(leaf, torch.Tensor | np.ndarray)]
    arrays = [array for array in arrays if _is_dense(array) and array.ndim and len(array)]
    if not arrays or any(isinstance(array, torch.Tensor) and not array.is_cpu for array in arrays):
        return None
    hashes = [0] * len(arrays[0])
    for array in arrays:
        if len(array) == len(hashes) and getattr(array.dtype, "kind", "") != "O":
            rows = array.detach().as_subclass(torch.Tensor) if torch.is_tensor(array) else array
            rows = rows.reshape(len(hashes), -1)
            rows = _as_numbers(rows[:, :: rows.shape[1] // _ROW_ELEMENTS | 1])
            hashes = [zlib.crc32(row.tobytes(), old) for row, old in zip(rows, hashes, strict=True)]
    for path, leaf in found:  # a column of texts or ids
        if isinstance(leaf, str | int) and path and path[-1] in range(len(hashes)):
            hashes[path[-1]] = zlib.crc32(ascii(leaf).encode(), hashes[path[-1]])
    return hashes


def _is_dense(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return True
    return array.layout == torch.strided and not (
        array.is_nested or array.is_quantized or array.is_meta
    )


def _as_numbers(array: Any) -> NDArray[Any]:
    """In one type, as NumPy has no bfloat16."""
    if isinstance(array, np.ndarray):
        return array
    return array.to(torch.complex128 if array.is_complex() else torch.float64).numpy(force=True)
