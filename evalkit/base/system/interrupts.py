"""Keeps Ctrl-C out of the code that takes and gives back threads, processes and descriptors.

Python may raise KeyboardInterrupt after any call, such as the one that has just opened a file that
nothing owns yet. So an owner is written like this:

    with uninterrupted(), ExitStack() as owned:
        ...                     # take things
        with interruptible():
            ...                 # whatever may be long: waits, and users' code

Within the outermost block only the first Ctrl-C is ever held, so no block can trap the user.

The few instructions at either end of the user's own `with` cannot be guarded. A pool or a
prefetcher then ends when it is dropped, and `profiling()` goes on recording. On Python 3.14, Ctrl-C
can also leave any `with lock:` locked. evalkit's locks allow for that, and cloudpickle's does not.
"""

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ClassVar, TypeAlias

Handler: TypeAlias = Callable[[int, FrameType | None], object]

if sys.platform != "win32":
    _libc = ctypes.CDLL(None)


class _Gate:
    """Stands in front of the handler of SIGINT, and holds the first signal while it is shut."""

    current: ClassVar["_Gate | None"] = None

    def __init__(self, handler: Handler) -> None:
        self.handler, self.shut = handler, True
        self._seen = self._holding = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.shut and not self._seen:
            self._seen = self._holding = True
        else:
            self._seen = True
            self._let_through(frame)
            self.handler(number, frame)

    def _let_through(self, frame: FrameType | None) -> None:
        if self._holding:
            self._holding = False
            self.handler(signal.SIGINT, frame)

    def _set(self, shut: bool) -> None:
        self.shut = shut
        if not shut:
            self._let_through(None)

    @contextlib.contextmanager
    def kept(self, shut: bool) -> Iterator[None]:
        before = self.shut
        try:
            self._set(shut)
            yield
        finally:
            self._set(before)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        handler = self.handler
        try:
            with contextlib.suppress(ValueError):  # an embedded interpreter may get no signals
                _install(self)
            _Gate.current = self
            yield
        finally:
            _Gate.current = None
            if signal.getsignal(signal.SIGINT) is self:  # or the block has set one of its own
                _install(handler)
            self._set(shut=False)

    @classmethod
    def forget(cls) -> None:
        """Stop holding Ctrl-C back in a forked child, which may never leave the block."""
        if (gate := cls.current) is not None:
            cls.current, gate.shut, gate._holding = None, False, False


def _install(handler: Handler) -> None:
    """`signal.signal` alone would drop a native handler that is in front of Python's."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, handler)
    else:
        action = ctypes.create_string_buffer(512)
        _libc.sigaction(signal.SIGINT, None, action)
        signal.signal(signal.SIGINT, handler)
        _libc.sigaction(signal.SIGINT, action, None)


def on_main_thread() -> bool:
    """No other thread is ever interrupted."""
    return threading.get_ident() == threading.main_thread().ident


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block ends, or reaches an `interruptible` part."""
    if not on_main_thread():
        yield
    elif _Gate.current is not None:
        with _Gate.current.kept(shut=True):
            yield
    else:
        handler = signal.getsignal(signal.SIGINT)  # no function if it is ignored, or is fatal
        with _Gate(handler).installed() if callable(handler) else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C through, inside `uninterrupted`. Elsewhere this does nothing."""
    gate = _Gate.current if on_main_thread() else None
    with gate.kept(shut=False) if gate else contextlib.nullcontext():
        yield


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that Ctrl-C cannot leave locked."""

    if sys.version_info[:2] == (3, 14):  # it may raise between a native `__enter__` and the block

        def __enter__(self) -> bool:
            try:
                return self.acquire()
            except BaseException:
                # release() fails if acquire() was interrupted before it got the lock.
                with contextlib.suppress(RuntimeError):
                    self.release()
                raise


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Gate.forget)
