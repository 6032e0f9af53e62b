"""Who holds the GIL, and how soon a thread that samples another one gets it.

Python hands the GIL over after 5 ms, and torch does so in every call. Left alone, any shorter
stretch of pure Python would be blamed on the next torch call.
"""

import contextlib
import dis
import functools
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from evalkit.base.system.frames import no_collection

if sys.platform == "linux":
    import resource

NAP = 200e-6
_LATE = 2e-3
SOON = 200e-6
AT_ONCE = 1e-6  # only for a moment, as it slows down threads that compete for the GIL
# No native call runs in these, so a thread that stands at one was made to hand the GIL over.
_ONLY_PYTHON = {code for name, code in dis.opmap.items() if "BACKWARD" in name or name == "RESUME"}


class SwitchInterval:
    """Shared, as profiles may overlap."""

    _usual = sys.getswitchinterval()

    @classmethod
    def set(cls, seconds: float | None) -> None:
        """None goes back to the interval that the profiled code has."""
        cls.setter(seconds)()

    @classmethod
    def setter(cls, seconds: float | None) -> Callable[[], None]:
        current = sys.getswitchinterval()
        if all(abs(current - ours) > 2e-7 for ours in (SOON, AT_ONCE)):
            cls._usual = current
        rounded = (seconds or cls._usual) + 5e-7  # it is truncated to microseconds
        return functools.partial(sys.setswitchinterval, rounded)


def hurried_nap(seconds: float) -> list[Callable[[], None]]:
    """Built-ins to call in turn. They sleep, and then take the GIL back at once."""
    sleep = functools.partial(time.sleep, seconds)
    return [SwitchInterval.setter(AT_ONCE), sleep, SwitchInterval.setter(None)]


def times_blocked() -> int:
    """How often this thread has slept or waited for a lock. Only Linux counts it.

    A thread that wakes late, and was blocked only by its sleep, has lacked a core and not the GIL.
    """
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0


def is_held_by(thread: int, frame: FrameType | None, position: int | None) -> bool:
    """Given where it just was. Without the GIL it stays in one call, and does not delay us."""
    if (
        frame is not None
        and position is not None
        and frame.f_code.co_code[position] in _ONLY_PYTHON
    ):
        return True  # a tight loop would be at the same place again
    before, blocked = time.perf_counter(), times_blocked()
    time.sleep(NAP)
    with no_collection():
        later = sys._current_frames().get(thread)
    moved = later is not frame or (frame is not None and frame.f_lasti != position)
    return moved or (time.perf_counter() - before > _LATE and times_blocked() != blocked + 1)


def wake_this_thread_on_time() -> None:
    """Linux lets each timer run 50 us late, which is longer than many a line takes."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{threading.get_native_id()}/timerslack_ns").write_text("1")
