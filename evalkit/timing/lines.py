"""Line timings of chosen functions, by line_profiler 4.2 or 5."""

import contextlib
import functools
import gc
import inspect
import linecache
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from evalkit.base.checks import require
from evalkit.base.errors import InputError
from evalkit.timing.labels import display_name, printable
from evalkit.timing.record import LineTime

Location: TypeAlias = tuple[str, int]  # a function's file and first line
Timings: TypeAlias = list[tuple[Location, int, int, float]]  # with a line, its hits and its seconds


def functions_of(target: Any) -> list[FunctionType]:
    """The user's own functions behind a decorator, a partial, a method, a class or a model."""
    while isinstance(target, functools.partial) or inspect.ismethod(target):
        target = target.func if isinstance(target, functools.partial) else target.__func__
    if hasattr(target, "__wrapped__"):
        return functions_of(target.__wrapped__)
    if isinstance(target, FunctionType):
        # A decorator without functools.wraps keeps the real function in its closure.
        hidden = inspect.getclosurevars(target).nonlocals if target.__closure__ else {}
        inner = [item for item in hidden.values() if isinstance(item, FunctionType)]
        wraps = target.__code__.co_flags & inspect.CO_VARARGS and target not in inner
        return [target, *(f for item in inner if wraps for f in functions_of(item))]
    if isinstance(target, type):
        methods = [item for item in vars(target).values() if isinstance(item, FunctionType)]
        if methods:
            return [function for method in methods for function in functions_of(method)]
    elif callable(target):
        method = getattr(type(target), "forward", type(target).__call__)
        if isinstance(method, FunctionType):
            return functions_of(method)
    raise InputError(
        f"lines= takes functions written in Python, not {target!r}. Pass the function itself, "
        "as in lines=[validate] or lines=[Scorer.update]."
    )


def _location(code: CodeType) -> Location:
    return code.co_filename, code.co_firstlineno


class _Tracing(threading.local):
    """Tracers may end in any order. The last one puts back a debugger's or a coverage tool's."""

    def __init__(self) -> None:
        self.tracers: set[LineTracer] = set()
        self.earlier: Any = None


_tracing = _Tracing()
# line_profiler pads a function's code to tell twins apart. These are the unpadded ones.
_originals: dict[FunctionType, CodeType] = {}
_users: Counter[FunctionType] = Counter()


class LineTracer:
    def __init__(self, targets: Iterable[Any] = ()) -> None:
        self._profiler = require("line_profiler").LineProfiler()
        self._sources: dict[Location, tuple[str, list[str]]] = {}
        self._functions: set[FunctionType] = set()
        self._remote: Timings = []
        for target in targets:
            self.add(target)

    @classmethod
    def at(cls, locations: Iterable[Location]) -> "LineTracer":
        """A tracer for a worker process's own copies of the functions at `locations`."""
        wanted = set(locations)
        gc.unfreeze()  # or the libraries that the worker was forked with would not be listed
        objects = gc.get_objects()
        return cls(
            f for f in objects if type(f) is FunctionType and _location(f.__code__) in wanted
        )

    @property
    def locations(self) -> tuple[Location, ...]:
        return tuple(self._sources)

    def add(self, target: Any) -> None:
        for function in functions_of(target):
            if function in self._functions:
                continue
            self._functions.add(function)
            _users[function] += 1
            code = _originals.setdefault(function, function.__code__)
            linecache.checkcache(code.co_filename)
            last = max(line for _, _, line in code.co_lines() if line is not None)
            lines = range(code.co_firstlineno, last + 1)
            source = [linecache.getline(code.co_filename, line).rstrip() for line in lines]
            self._sources[_location(code)] = code.co_qualname, source
            self._profiler.add_function(function)

    @contextlib.contextmanager
    def this_thread(self) -> Iterator[None]:
        if self in _tracing.tracers:
            yield
            return
        if not _tracing.tracers:
            _tracing.earlier = sys.gettrace()
        _tracing.tracers.add(self)
        try:
            self._profiler.enable_by_count()
            yield
        finally:
            self._profiler.disable_by_count()
            _tracing.tracers.discard(self)
            if not _tracing.tracers:
                sys.settrace(_tracing.earlier)

    def timings(self) -> Timings:
        stats = self._profiler.get_stats()
        return [
            ((file, first), line, hits, ticks * stats.unit)
            for (file, first, _), rows in stats.timings.items()
            for line, hits, ticks in rows
        ]

    def absorb(self, timings: Timings) -> None:
        self._remote += timings

    def release(self) -> None:
        """Give the functions their own code back, unless another tracer still has them."""
        while self._functions:
            function = self._functions.pop()
            _users[function] -= 1
            if not _users[function]:
                function.__code__ = _originals.pop(function)
                del _users[function]

    def line_times(self) -> tuple[LineTime, ...]:
        hits: Counter[tuple[Location, int]] = Counter()
        seconds: dict[tuple[Location, int], float] = {}
        for location, line, count, took in self.timings() + self._remote:
            hits[location, line] += count
            seconds[location, line] = seconds.get((location, line), 0.0) + max(took, 0.0)
        return tuple(
            LineTime(
                display_name(location[0]),
                name,
                line,
                printable(text),
                hits[location, line],
                seconds.get((location, line), 0.0),
            )
            for location, (name, source) in self._sources.items()
            for line, text in enumerate(source, location[1])
        )
