"""Has the main thread call a function between two of its instructions, on another's request.

Only a thread itself can read its frames' variables safely. Python runs a signal's handler on the
main thread, and can be told of a signal that the system never sent. So no system call is cut short.
"""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from evalkit.base.patches import instead

_SIGNAL = getattr(signal, "SIGURG", None)  # which a process ignores unless it asks for it
_wakeup = [-1]  # a descriptor on which the program would hear of the signal
_visitors: list[Callable[[FrameType], None]] = []


def visit(number: int, frame: FrameType | None) -> None:
    for visitor in _visitors[:] if frame else ():
        visitor(frame)  # type: ignore[arg-type]


@contextlib.contextmanager
def visiting(visitor: Callable[[FrameType], None]) -> Iterator[None]:
    """It does nothing on another thread, on Windows, or if the program has a use for the signal."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (_SIGNAL and is_main and signal.getsignal(_SIGNAL) in (signal.SIG_DFL, visit)):
        yield
        return
    _visitors.append(visitor)
    try:
        signal.signal(_SIGNAL, visit)
        with instead(signal, "set_wakeup_fd", _noted):
            signal.set_wakeup_fd(signal.set_wakeup_fd(-1))  # the only way to read it
            yield
    finally:
        _visitors.remove(visitor)
        if not _visitors and signal.getsignal(_SIGNAL) is visit:
            with contextlib.suppress(ValueError):  # the block ended on another thread
                signal.signal(_SIGNAL, signal.SIG_DFL)


def _noted(original: Callable[..., int], descriptor: int, **options: bool) -> int:
    before = original(descriptor, **options)
    _wakeup[0] = descriptor
    return before


def ask_for_a_visit() -> None:
    if _SIGNAL and _wakeup[0] == -1 and signal.getsignal(_SIGNAL) is visit:
        _thread.interrupt_main(_SIGNAL)
