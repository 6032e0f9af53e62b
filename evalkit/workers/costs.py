"""What it costs on this machine to start workers, and to hand batches to them."""

import functools
import pickle
import socket
import sys
from collections.abc import Iterable
from time import perf_counter

from evalkit.base.libraries import within
from evalkit.timing.record import Costs
from evalkit.workers import starting

# On the machine where the defaults of `Costs` were measured.
_USUAL_MESSAGE = 15e-6
_USUAL_IMPORT = 1.3e-3  # seconds for each module
_CORE = ("torch", "numpy", "scipy", "evalkit")


@functools.cache
def _measured() -> tuple[float, float]:
    """How slow Python and system calls are here, and the seconds to copy a byte. It takes 3 ms."""
    nest, messages, copies = [{"key": (n, str(n))} for n in range(20)], [], []
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for _ in range(30):
            began = perf_counter()
            ours.sendall(pickle.dumps(nest))
            sum(len(str(item)) for item in pickle.loads(theirs.recv(4096)))
            messages.append(perf_counter() - began)
    source, target = b"1" * (2 << 20), memoryview(bytearray(2 << 20))
    for _ in range(2):
        began = perf_counter()
        target[:] = source
        copies.append((perf_counter() - began) / len(source))
    # A batch is seldom in the cache, as this one is.
    return min(messages) / _USUAL_MESSAGE, 2 * min(copies)


def costs_here(libraries: Iterable[str]) -> Costs:
    """For metrics that need these libraries, by their modules' names."""
    slowness, per_byte = _measured()
    missing = {"torch", *(name.partition(".")[0] for name in libraries)} - starting.preloaded()
    # A large library imports many others, so all that this process has loaded may be needed.
    names = list(sys.modules)
    core = sum(within(name, _CORE) for name in names)
    modules = core if "torch" in missing else 0
    if missing - {*_CORE}:
        modules += len(names) - core
    usual = Costs()
    return Costs(
        thread=usual.thread * slowness,
        process=usual.process * slowness,
        prefetch=usual.prefetch * slowness,
        per_byte=per_byte,
        first_start=modules * _USUAL_IMPORT * slowness,
    )
