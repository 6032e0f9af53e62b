"""The lanes of one run in progress."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeAlias

from evalkit.base.system.interrupts import Lock
from evalkit.timing.labels import LABELS, code_of, printable
from evalkit.timing.record import CALLER, Faster, Feed, Label, Lane, LaneKind, Record, Rows, Scoring
from evalkit.timing.track import Probes, Track

if TYPE_CHECKING:
    from evalkit.timing.lines import LineTracer

# A span that can cross to another process: (label, start, end, own, depth).
Portable: TypeAlias = tuple[Label, int, int, int, int]

MAX_FEEDS = 200


class _Several:
    """Stands for the tracks of profiles that run at the same time."""

    def __init__(self, recorders: tuple["Recorder", ...]) -> None:
        self._locals, self.track = [recorder.local for recorder in recorders], self

    def enter(self, code: int) -> None:
        for local in self._locals:
            local.track.enter(code)

    def exit(self, code: int) -> None:
        for local in self._locals:
            local.track.exit(code)


class _Route:
    """`local.track` is the shortest way from a phase to this thread's track."""

    __slots__ = ("local",)

    def __init__(self) -> None:
        self.local: _PerThread | _Several | None = None


ROUTE = _Route()


class Active:
    """The recorders that are running. The tuple is replaced whole, so readers need no lock."""

    recorders: tuple["Recorder", ...] = ()
    changes = 0
    _lock = Lock()

    @classmethod
    def become(cls, recorders: tuple["Recorder", ...]) -> None:
        cls.recorders, cls.changes = recorders, cls.changes + 1
        if len(recorders) > 1:
            ROUTE.local = _Several(recorders)
        else:
            ROUTE.local = recorders[0].local if recorders else None

    @classmethod
    def add(cls, recorder: "Recorder") -> None:
        with cls._lock:
            cls.become((*cls.recorders, recorder))

    @classmethod
    def remove(cls, recorder: "Recorder") -> None:
        with cls._lock:
            cls.become(tuple(other for other in cls.recorders if other is not recorder))


if hasattr(os, "register_at_fork"):  # a DataLoader's forked workers record nothing
    os.register_at_fork(after_in_child=lambda: Active.become(()))


class _PerThread(threading.local):
    def __init__(self, tracks: list[Track], lanes: list[Lane], lock: Lock) -> None:
        self.track = _new_track(tracks, lanes, lock, threading.current_thread().name, "thread")


def _new_track(
    tracks: list[Track], lanes: list[Lane], lock: Lock, name: str, kind: LaneKind
) -> Track:
    lane = Lane(printable(name), kind)
    with lock:
        if lane not in lanes:
            lanes.append(lane)
        tracks.append(Track(lanes.index(lane)))
        return tracks[-1]


class Recorder:
    """Gives each thread its own track, and takes in what workers and ranks timed."""

    def __init__(self, probes: Probes | None = None) -> None:
        self.start = perf_counter_ns()
        self.tracks: list[Track] = []
        self.lanes: list[Lane] = []
        self._lock = Lock()
        self._remote: dict[tuple[str, LaneKind], Track] = {}
        self.local = _PerThread(self.tracks, self.lanes, self._lock)
        self.caller = self.local.track = self.tracks[CALLER] = Track(CALLER, probes)
        self.lanes[CALLER] = Lane("caller", "caller")
        self.scoring: Scoring | None = None
        self.scores: dict[str, float] = {}
        self.directions: dict[str, int] = {}
        self.feeds: list[Feed] = []
        self.faster: Callable[[], Faster] | None = None  # what it has done during this run
        self.ranks: list[tuple[int, Record]] = []
        self.tracer: LineTracer | None = None

    def remote_track(self, name: str, kind: LaneKind) -> Track:
        if (name, kind) not in self._remote:
            self._remote[name, kind] = _new_track(self.tracks, self.lanes, self._lock, name, kind)
        return self._remote[name, kind]

    def absorb(self, lane: str, spans: Iterable[Portable]) -> None:
        """Take in a worker process's spans. `perf_counter` is one clock for the whole machine."""
        track = self.remote_track(lane, "process")
        for label, start, end, own, depth in spans:
            if start >= self.start:
                track.add(code_of(label), start, end, own, depth)

    def drain(self) -> list[Portable]:
        """Hand over the calling thread's spans, for another process to `absorb`."""
        rows: Rows = self.caller.rows()
        self.caller.clear()
        return [
            (LABELS[code], start, end, own, depth)
            for _, code, depth, start, end, own in rows.tolist()
        ]


def tracing_lines() -> contextlib.AbstractContextManager[Any]:
    """Extend `profiling(lines=...)` to the current background thread."""
    tracer = active_tracer()
    return tracer.this_thread() if tracer else contextlib.nullcontext()


def active_tracer() -> "LineTracer | None":
    return next((recorder.tracer for recorder in Active.recorders if recorder.tracer), None)
