"""Copies of arrays in shared memory. One that has not changed is not copied again.

An array on a GPU is cloned there, and then copied on a side stream.
"""

import mmap
import warnings
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import psutil
import torch

from evalkit.base.errors import EvalkitWarning
from evalkit.base.system.interrupts import Lock
from evalkit.batches.arena import Arena, Slot
from evalkit.batches.packing import Packed
from evalkit.batches.transfer import Arrival, snapshot_to_host
from evalkit.workers.apart import Bytes

_CHUNK = 1 << 20  # bytes that are compared at a time
_DEVICE_CHUNK = 1 << 24
_ROW = 4096  # bytes that give one number of a checksum
_WORTH_A_WAIT = 1 << 18  # bytes on a device, since reading a checksum waits for its queue


class Stored:
    """The bytes of one array at one moment: in the arena, or else in this process's memory."""

    def __init__(self, place: Any, arrival: Arrival | None = None) -> None:
        self.place: Slot | Any = place
        self.arrival = arrival  # while it is on its way from a device
        self.checksum: bytes | None = None  # of an array on a device that has never changed


class Store:
    def __init__(self) -> None:
        self._lock = Lock()
        self._last: dict[tuple[Any, int, int], Stored] = {}  # by where the live array is
        self._shared: weakref.WeakSet[Stored] = weakref.WeakSet()
        self._arena: _Recycling | None = None
        self._shortage: OSError | None = None
        self._warned = False
        try:
            # Only the pages that are written to take memory.
            self._arena = _Recycling(psutil.virtual_memory().total)
        except OSError as error:
            self._shortage = error

    @property
    def descriptors(self) -> list[int]:
        return [self._arena.descriptor] if self._arena else []

    def keep(self, arrays: list[Bytes]) -> list[Stored]:
        """The values are compared, as a write through `.data` or NumPy leaves no other trace."""
        before, self._last = self._last, {}
        for array in arrays:
            if (key := _address(array)) not in self._last:
                keep = self._from_host if isinstance(array, np.ndarray) else self._from_device
                self._last[key] = keep(array, before.pop(key, None))
        self._warn_of_shortage()
        return [self._last[_address(array)] for array in arrays]

    def _from_host(self, array: Any, last: Stored | None) -> Stored:
        with self._lock:
            if last is not None and _are_equal(array, self._view(last)):
                return last
        if not self._share(stored := Stored(array)):
            stored.place = array.copy()
        return stored

    def _from_device(self, array: Any, last: Stored | None) -> Stored:
        may_be_frozen = len(array) >= _WORTH_A_WAIT and (last is None or last.checksum is not None)
        now = checksum(array) if may_be_frozen else None
        if last is not None and now is not None and now == last.checksum:
            return last
        on_host, arrival = snapshot_to_host(Packed(b"", [array]))
        stored = Stored(on_host.leaves[0].numpy(), arrival)
        stored.checksum = now if last is None else None
        return stored

    def places(self, arrays: list[Stored]) -> list[Any]:
        """For `opened`. On the driver's thread, so that training does not wait for a device."""
        for stored in arrays:
            if stored.arrival is not None:
                stored.arrival()
                stored.arrival = None
                self._share(stored)
        return [stored.place for stored in arrays]

    def read(self, stored: Stored) -> Any:
        if (arrival := stored.arrival) is not None:
            arrival()
        with self._lock:
            return self._view(stored).copy()

    def _view(self, stored: Stored) -> Any:
        in_arena = isinstance(stored.place, Slot)
        return self._arena.view(stored.place) if self._arena and in_arena else stored.place

    def _share(self, stored: Stored) -> bool:
        with self._lock:
            try:
                put = self._arena and self._arena.put(Packed(b"", [stored.place]))
            except OSError as error:
                put, self._shortage = None, error
            if not (self._arena and put):
                return False
            stored.place = put[0].leaves[0]
            self._arena.free_with(stored, put[1])
            self._shared.add(stored)
            return True

    def _warn_of_shortage(self) -> None:
        if self._shortage is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"There is not enough shared memory ({self._shortage}), so the weights go to the "
                "validator by a slower route. The scores are the same.",
                EvalkitWarning,
                stacklevel=7,
            )

    def close(self) -> None:
        """Results that are still held keep their weights."""
        with self._lock:
            self._last = {}
            if self._arena is not None:
                try:
                    for stored in list(self._shared):
                        stored.place = self._view(stored).copy()
                finally:
                    self._arena.close()
                    self._arena = None


def opened(places: list[Any], descriptors: list[int]) -> list[Any]:
    """In the validator's process. The map is private, so the model may write to its tensors."""
    end = max((it.offset + it.nbytes for it in places if isinstance(it, Slot)), default=0)
    memory = mmap.mmap(descriptors[0], end, access=mmap.ACCESS_COPY) if end else b""
    return [
        np.frombuffer(memory, np.uint8, it.nbytes, it.offset) if isinstance(it, Slot) else it
        for it in places
    ]


class _Recycling(Arena):
    """The same sizes come at every step, so a freed block waits for the next of its size."""

    def __init__(self, size: int) -> None:
        super().__init__(size, largest=None)
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._lists: dict[int, list[int]] = {}  # to which each block goes back

    def _allocate(self, size: int) -> int | None:
        step = max(64, 1 << max(0, size.bit_length() - 4))  # so that like sizes share a list
        size = -(-size // step) * step
        free = self._free[size]
        if (block := free.pop() if free else super()._allocate(size)) is not None:
            self._lists[block] = free
        return block

    def free(self, block: int) -> None:
        self._lists[block].append(block)

    def free_with(self, owner: object, block: int) -> None:
        weakref.finalize(owner, self._lists[block].append, block)  # which needs no lock

    def view(self, slot: Slot) -> Any:
        assert self._memory is not None
        return np.frombuffer(self._memory, np.uint8, slot.nbytes, slot.offset)


def _address(array: Bytes) -> tuple[Any, int, int]:
    if isinstance(array, np.ndarray):
        return None, array.ctypes.data, len(array)
    return array.device, array.data_ptr(), len(array)


def _are_equal(first: Any, second: Any) -> bool:
    """It stops at the first chunk that differs, so a weight that is trained costs nothing."""
    word = np.uint8 if len(first) % 8 else np.uint64
    return all(
        np.array_equal(first[at : at + _CHUNK].view(word), second[at : at + _CHUNK].view(word))
        for at in range(0, len(first), _CHUNK)
    )


def checksum(flat: torch.Tensor) -> bytes:
    """Of flat bytes, on their own device. Each word has its own factor, so a swap shows too."""
    factors = np.random.RandomState(0).randint(1, 1 << 20, _ROW // 4)
    on_device, sums = torch.from_numpy(factors).to(flat.device), []
    for chunk in flat.split(_DEVICE_CHUNK):
        whole = torch.cat([chunk, chunk.new_zeros(-len(chunk) % _ROW)])
        sums.append((whole.view(torch.int32).view(-1, _ROW // 4) * on_device).sum(1))
    return torch.cat(sums).cpu().numpy().tobytes()
