"""One stretch of shared memory whose blocks are reused, batch after batch.

It has no name, so it cannot outlive the processes that hold it, and it costs one descriptor
however many batches pass through. On Linux it is not limited by the size of /dev/shm.
"""

import bisect
import ctypes
import mmap
import os
import sys
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.system.file_descriptors import nameless_file
from evalkit.base.system.interrupts import Lock
from evalkit.batches.packing import (
    Array,
    Packed,
    copy_array,
    dense,
    is_array,
    is_plain,
)

_ALIGN = 64
_LARGEST = 8 << 30
_QUICK_COPY = 1 << 14  # bytes; up to here, getting the GIL back takes longer than the copy


class Slot(NamedTuple):
    """Where an array lies in the arena. It stands in for the array among a batch's leaves."""

    offset: int
    nbytes: int
    dtype: Any  # torch's or NumPy's, which also says which kind of array it was
    shape: tuple[int, ...]


class Arena:
    """The owner's side. Raises OSError wherever the system has no memory to share."""

    def __init__(self, size: int, largest: int | None = _LARGEST) -> None:
        if sys.platform == "win32":
            raise OSError("descriptors cannot be handed to a child process on Windows")
        self._size = min(size, largest or size)
        self._file = nameless_file()
        try:
            self._file.truncate(self._size)
            self._memory: mmap.mmap | None = mmap.mmap(self.descriptor, self._size)
        except OSError:
            self._file.close()
            raise
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._taken: list[tuple[int, int]] = []  # (start, end), in order
        self._backed = 0
        self._lock = Lock()
        _arenas.add(self)

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def put(self, packed: Packed) -> tuple[Packed, int] | None:
        """Give the batch with a `Slot` for each array, and its block. None if there is no room."""
        leaves = list(packed.leaves)
        arrays, size = [], 0
        for at, leaf in enumerate(leaves):
            if is_array(leaf) and is_plain(leaf) and (nbytes := leaf.nbytes):
                arrays.append((at, leaf, size, nbytes))
                size += _aligned(nbytes)
        if (block := self._allocate(size or _ALIGN)) is None:
            return None
        try:
            for at, array, offset, nbytes in arrays:
                self._write(array, block + offset, nbytes)
                leaves[at] = Slot(block + offset, nbytes, array.dtype, tuple(array.shape))
        except BaseException:
            self.free(block)
            raise
        return Packed(packed.skeleton, leaves), block

    def get(self, packed: Packed) -> Packed:
        """Copies of what `put` stored."""

        def copy(leaf: Any) -> Any:
            if type(leaf) is not Slot:
                return copy_array(leaf) if is_array(leaf) else leaf
            if self._memory is None:
                raise OSError("the arena is closed")
            return copy_array(_view(_window(self._memory, leaf), leaf))

        return Packed(packed.skeleton, list(map(copy, packed.leaves)))

    def _write(self, array: Array, offset: int, nbytes: int) -> None:
        memory = self._memory  # stays mapped meanwhile, if another thread closes the arena
        try:
            if memory is None:
                raise OSError("the arena is closed")
            if not isinstance(array, torch.Tensor):
                np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
                return
            source = dense(array)
            if nbytes <= _QUICK_COPY:
                memory[offset : offset + nbytes] = ctypes.string_at(source.data_ptr(), nbytes)
            else:
                ctypes.memmove(self._address + offset, source.data_ptr(), nbytes)
        finally:
            # Otherwise a stored traceback would keep the whole arena mapped.
            del memory

    def _allocate(self, size: int) -> int | None:
        """The lowest gap that fits: its pages are the likeliest to be mapped and in the cache."""
        with self._lock:
            start = self._taken[-1][1] if self._taken else 0
            # Searching a long backlog of small batches would cost more than it saves.
            if len(self._taken) < 64 or self._taken[0][0] >= size or start + size > self._size:
                start = 0
                for begin, end in self._taken:
                    if begin - start >= size:
                        break
                    start = end
            if start + size > self._size:
                return None
            if start + size > self._backed and hasattr(os, "posix_fallocate"):
                # A shortage shows here as an error, and not later as a bus error.
                os.posix_fallocate(self.descriptor, self._backed, start + size - self._backed)
                self._backed = start + size
            bisect.insort(self._taken, (start, start + size))
            return start

    def free(self, block: int) -> None:
        with self._lock:
            del self._taken[bisect.bisect_left(self._taken, (block, 0))]

    def close(self) -> None:
        self._file.close()
        self._memory = None  # the mapping goes with its last reference


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


def _close_in_fork() -> None:
    """A DataLoader's worker may outlive the pool, and would keep all of this memory."""
    for arena in list(_arenas):
        arena.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_fork)


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def _window(memory: mmap.mmap, slot: Slot) -> Any:
    return np.frombuffer(memory, np.uint8, slot.nbytes, slot.offset)


def _view(window: Any, slot: Slot) -> Any:
    if isinstance(slot.dtype, torch.dtype):
        return torch.frombuffer(window, dtype=slot.dtype).view(slot.shape)
    return window.view(slot.dtype).reshape(slot.shape)


class ArenaReader:
    """A worker's side. It gives out views, and notices when a metric keeps one."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._views: list[weakref.ref[Any]] = []

    def open(self, packed: Packed) -> Packed:
        leaves = [self._view(leaf) if type(leaf) is Slot else leaf for leaf in packed.leaves]
        return Packed(packed.skeleton, leaves)

    def _view(self, slot: Slot) -> Array:
        window = _window(self._memory, slot)
        # Every torch or NumPy view of `window` keeps it alive.
        self._views.append(weakref.ref(window))
        return _view(window, slot)

    def still_in_use(self) -> bool:
        """Whether anything that `open` gave out since the last call has been kept."""
        views, self._views = self._views, []
        return any(window() is not None for window in views)
