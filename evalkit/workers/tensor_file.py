"""Large tensors go to child processes once, in a file without a name that each child maps.

A child's mapping is private, so it can write to its tensors. Only the pages that it writes to are
copied.
"""

import mmap
import sys
import weakref
from typing import IO, Any

import numpy as np
import torch

from evalkit.base.system.file_descriptors import nameless_file
from evalkit.batches.packing import outside_inference

LARGE = 1 << 18  # bytes
_ALIGN = 64

_mapped: list[Any] = []  # in a child, its owner's file


class TensorFile:
    """The owner's side. The file is made for the first tensor, and closed when this is dropped."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0

    @property
    def descriptors(self) -> list[int]:
        return [self._file.fileno()] if self._file is not None and self._size else []

    def add(self, data: memoryview) -> int | None:
        """Gives its offset, or None if the system has no memory to share."""
        if sys.platform == "win32":  # where a child cannot be handed a descriptor
            return None
        try:
            if self._file is None:
                self._file = nameless_file()
                weakref.finalize(self, self._file.close)
            offset, rest = self._file.seek(-(-self._size // _ALIGN) * _ALIGN), data
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            return None
        self._size = offset + len(data)
        return offset


def receive(descriptor: int) -> None:
    _mapped.append(np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), np.uint8))


def tensor_at(offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    with outside_inference():
        return torch.frombuffer(_mapped[0][offset : offset + size], dtype=dtype).view(shape)
