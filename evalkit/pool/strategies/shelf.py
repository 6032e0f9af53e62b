"""Sends metrics to worker processes again and again, with each large array written only once.

The arrays lie in a file without a name. A worker maps it privately for each parcel, so it always
finds them as they were sent, and only the pages that it writes to are copied.
"""

import contextlib
import mmap
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from evalkit.base.errors import InputError
from evalkit.workers import pickling
from evalkit.workers.apart import Apart

_LARGE = 1 << 16  # bytes
_ALIGN = 64

_Key = tuple[int, int, int]  # size, checksum, and how many equal arrays come before it


class Parcel(NamedTuple):
    data: bytes
    arrays: list[bytearray | range]  # each itself, or its place in the file

    def opened(self, descriptor: int | None) -> Any:
        file: Any = None
        if descriptor is not None and any(isinstance(it, range) for it in self.arrays):
            file = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
        arrays = (file[it.start : it.stop] if isinstance(it, range) else it for it in self.arrays)
        return pickling.loads(self.data, arrays)


class Pickled(NamedTuple):
    """Its arrays are still the metrics' own memory."""

    data: bytes
    arrays: list[Any]
    libraries: frozenset[str]

    @classmethod
    def of(cls, metrics: dict[str, Any]) -> "Pickled":
        apart = Apart(torch.device("cpu"))
        try:
            pickled = pickling.for_child(metrics, "A metric", apart=apart)
        except InputError:
            for name, metric in metrics.items():
                pickling.for_child(metric, f"The metric {name!r}")
            raise
        arrays = [it.cpu().numpy() if torch.is_tensor(it) else it for it in apart.arrays]
        return cls(pickled.data, arrays, pickled.libraries)


class Shelf:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[_Key, range] = {}
        self._wanted: set[_Key] = set()

    def parcels(self, pickles: Iterable[Pickled], *, is_idle: bool) -> list[Parcel]:
        """Equal to the last ones unless a metric has changed.

        Workers that are idle have opened the last parcels, and read no array of earlier ones.
        """
        if is_idle:
            self._places = {key: at for key, at in self._places.items() if key in self._wanted}
        self._wanted = set()
        checksums: dict[tuple[int, int], int] = {}  # by address, as the pickles share arrays
        return [Parcel(it.data, self._stored(it.arrays, checksums)) for it in pickles]

    def _stored(self, arrays: list[Any], checksums: dict[Any, int]) -> list[bytearray | range]:
        stored: list[bytearray | range] = []
        seen: Counter[tuple[int, int]] = Counter()
        for array in arrays:
            place = None
            if len(array) >= _LARGE and sys.platform != "win32":  # where a child gets no file
                if (address := (array.ctypes.data, len(array))) not in checksums:
                    checksums[address] = zlib.crc32(array)
                seen[contents := (len(array), checksums[address])] += 1
                place = self._place((*contents, seen[contents]), array)
            stored.append(place or bytearray(array))
        return stored

    def _place(self, key: _Key, array: Any) -> range | None:
        """None if the system has no memory to share."""
        self._wanted.add(key)
        if key not in self._places:
            with contextlib.suppress(OSError):
                start, rest = self._file.seek(self._gap(len(array))), array.data
                while rest:
                    rest = rest[self._file.write(rest) :]
                self._places[key] = range(start, start + len(array))
        return self._places.get(key)

    def _gap(self, size: int) -> int:
        start = 0
        for place in sorted(self._places.values(), key=lambda it: it.start):
            if start + size <= place.start:
                break
            start = -(-place.stop // _ALIGN) * _ALIGN
        return start
