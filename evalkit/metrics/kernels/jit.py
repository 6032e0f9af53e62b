"""numba's compiler, as the kernels use it: without the GIL, and once for each machine."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numba

from evalkit.metrics.kernels.cache import Cache

part = numba.njit(nogil=True)  # only kernels call it, and it is compiled and cached with them


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled: Any = numba.njit(function, nogil=True)
    with contextlib.suppress(Exception):  # say if no folder can be written to
        compiled._cache = Cache(function)  # as cache=True does with numba's own
    known: set[tuple[Any, ...]] = set()

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (types := tuple(getattr(it, "dtype", None) for it in args)) not in known:
            with _one_process_at_a_time():
                compiled.compile(tuple(map(numba.typeof, args)))
            known.add(types)
        return compiled(*args)

    return call


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """The first worker compiles, and the others then find its code in the cache."""
    with open(__file__, "rb") as file, contextlib.ExitStack() as undo:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # a network file system may have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
                undo.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a fork may hold the file open
        yield
