"""Reading the frames of another thread, which is only safe while that thread cannot run.

The interpreter holds bare pointers into such a frame while it answers. If that frees an object
whose destructor gives up the GIL, as a tensor's does, the thread may return from the frame in the
meantime, and memory is corrupted. These are the two ways in which an answer can free something.
"""

import contextlib
import gc
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any

Place = tuple[FrameType, int]  # a frame, and how far it had got


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Python 3.11 may collect garbage as it makes a frame's object, as for `f_back`."""
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


def at_one_moment(thread: int, *first: Callable[[], Any]) -> tuple[list[Place], list[Any]]:
    """A thread's stack, innermost first, and the results of the built-ins that are called `first`.

    The GIL can pass to that thread at any line of Python. So all is read in one call, by iterators
    that are written in C.
    """
    leaf = map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames]))
    outwards = itertools.accumulate(itertools.chain(leaf, itertools.repeat("f_back")), getattr)
    frames, again = itertools.tee(itertools.takewhile(bool, outwards))
    places = zip(frames, map(operator.attrgetter("f_lasti"), again), strict=True)
    with no_collection():
        read = list(itertools.chain(map(operator.call, first), places))
    return read[len(first) :], read[: len(first)]


class Classes:
    """The class of each frame's `self`, from one reading of its `f_locals`.

    Before Python 3.13, a second reading would free the values that the first had copied.
    """

    def __init__(self) -> None:
        self._known: dict[FrameType, type] = {}

    def of(self, frame: FrameType) -> type:
        kind = self._known.get(frame)
        if kind is None:
            kind = self._known[frame] = type(frame.f_locals.get("self"))
        return kind

    def keep_only(self, running: Container[FrameType]) -> None:
        """Let go of the frames that have returned, and so of their variables."""
        for frame in list(self._known):
            if frame not in running:
                self._known.pop(frame, None)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Only for the frame's own thread."""
    is_a_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_function and "locals" in frame.f_code.co_names:
        return {}  # reading them changes the dict that it got
    variables = frame.f_locals
    own = dict(variables)
    # Python writes the dict back to a frame that a debugger or a profiler is being told of.
    is_in_use = sys.getrefcount(variables) > 3 or sys.gettrace() or sys.getprofile()
    if is_a_function and isinstance(variables, dict) and not is_in_use:
        variables.clear()  # or it would keep this batch alive for as long as the function runs
    return own


def outside_contextlib(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__") == "contextlib" and frame.f_back is not None:
        frame = frame.f_back
    return frame
