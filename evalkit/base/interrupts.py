"""Keeps Ctrl-C out of the code that takes and gives back threads, processes and descriptors.

Python may raise KeyboardInterrupt after any call, such as the one that has just opened a file that
nothing owns yet. So an owner is written like this:

    with uninterrupted(), ExitStack() as owned:
        ...                     # take things
        with interruptible():
            ...                 # whatever may be long: waits, and users' code

A second Ctrl-C is never held back, so no block can trap the user.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class _Gate:
    """Stands in front of the handler of SIGINT, and holds one signal while it is shut."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.thread = handler, threading.get_ident()
        self.shut, self._holding = True, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._holding = self.shut and not self._holding
        if not self._holding:
            self.handler(number, frame)

    def set(self, shut: bool) -> None:
        self.shut = shut
        if self._holding and not shut:
            self(signal.SIGINT, None)

    @contextlib.contextmanager
    def kept(self, shut: bool) -> Iterator[None]:
        before = self.shut
        try:
            self.set(shut)
            yield
        finally:
            self.set(before)


def _gate() -> _Gate | None:
    handler = signal.getsignal(signal.SIGINT)
    ours = isinstance(handler, _Gate) and handler.thread == threading.get_ident()
    return handler if ours else None  # type: ignore[return-value]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block ends, or reaches an `interruptible` part."""
    handler = signal.getsignal(signal.SIGINT)
    if gate := _gate():
        with gate.kept(shut=True):
            yield
    elif not callable(handler):  # it is ignored, or ends the process
        yield
    else:
        gate = _Gate(handler)
        try:
            with contextlib.suppress(ValueError):  # only the main thread is ever interrupted
                signal.signal(signal.SIGINT, gate)
            yield
        finally:
            if _gate() is gate:  # unless the block has chosen a handler of its own
                signal.signal(signal.SIGINT, handler)
            gate.set(shut=False)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C through, inside `uninterrupted`. Elsewhere this does nothing."""
    gate = _gate()
    with gate.kept(shut=False) if gate else contextlib.nullcontext():
        yield
