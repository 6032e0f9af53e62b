"""numba's cache of machine code, made optional: whatever is wrong with it, the kernel compiles."""

import contextlib
import hashlib
import pickle
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


class Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _Checked(self._cache_file, self._impl.locator.get_source_stamp())

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # so that the next save can replace it
            return None

    def save_overload(self, *args: Any) -> None:
        with contextlib.suppress(Exception):  # the disk is full or read-only, or the index damaged
            super().save_overload(*args)


class _Checked:
    """Saves code with a checksum, as numba would run damaged code, or that of another signature."""

    def __init__(self, files: Any, source: Any) -> None:
        self._files, self._source = files, source
        self.flush = files.flush

    def save(self, key: Any, code: Any) -> None:
        data = dumps(code)
        self._files.save(key, (self._checksum(key, data), data))

    def load(self, key: Any) -> Any:
        if (saved := self._files.load(key)) is None:
            return None
        checksum, data = saved
        return pickle.loads(data) if checksum == self._checksum(key, data) else None

    def _checksum(self, key: Any, data: bytes) -> bytes:
        return hashlib.sha256(repr((numba.__version__, self._source, key)).encode() + data).digest()
