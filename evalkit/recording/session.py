"""`profiling()`: starts the instruments, and turns what they saw into a `Profile`."""

import contextlib
import platform
import sys
import time
from collections.abc import Iterable
from time import perf_counter_ns
from types import FrameType
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.interrupts import uninterrupted
from evalkit.base.machine import cpu_name, usable_cores
from evalkit.base.patches import when_imported
from evalkit.base.plugins import subclasses_in
from evalkit.recording.instrument import Context, Draft, Instrument, warn_of_failure
from evalkit.recording.stacks import StackTable
from evalkit.report.profile import Profile, finish
from evalkit.timing.assemble import Assembly
from evalkit.timing.lines import LineTracer
from evalkit.timing.record import Load, Machine, Record
from evalkit.timing.recorder import Active, Recorder
from evalkit.timing.track import Probes

_INSTRUMENTS = "evalkit.recording.instruments"
_TORCH_INSTRUMENTS = "evalkit.recording.torch_instruments"


def profiling(*, auto: bool = True, lines: Iterable[Any] = ()) -> "Session":
    """Profile a `with` block. The `Profile` that it gives can be read once the block has ended.

    With `auto`, code without `timed` phases is profiled too: DataLoader waits, model calls and
    metrics are recognised, and a stack sampler names the lines behind the rest. `lines` are
    functions to time line by line, which slows them down.
    """
    targets = [lines] if callable(lines) or isinstance(lines, str) else list(lines)
    return Session(auto, LineTracer(targets) if targets else None)


class Session:
    def __init__(self, auto: bool, tracer: LineTracer | None) -> None:
        self._auto, self._tracer = auto, tracer
        self._profile = Profile()
        self._undo = contextlib.ExitStack()
        self._instruments: list[Instrument] = []
        self._started: float | None = None

    def __enter__(self) -> Profile:
        if self._started is not None:
            raise InputError("A profile is recorded once. Call profiling() again for another.")
        _find(_INSTRUMENTS)  # their imports are not part of the run
        if "torch" in sys.modules:
            _find(_TORCH_INSTRUMENTS)
        self._started = time.time()
        probes, stacks = Probes(), StackTable(_outside_contextlib(sys._getframe(1)))
        self._context = context = Context(Recorder(probes), probes, stacks, self._auto)
        context.recorder.tracer = self._tracer
        context.recorder.caller.revise = context.training.relabel
        try:
            self._begin(self._undo)
        except BaseException:  # also a Ctrl-C that was held back, as `__exit__` will not be called
            self._undo.close()
            raise
        return self._profile

    @uninterrupted()
    def _begin(self, undo: contextlib.ExitStack) -> None:
        undo.callback(self._context.stacks.release)
        Active.add(self._context.recorder)
        undo.callback(Active.remove, self._context.recorder)
        undo.callback(self._stop)
        undo.enter_context(when_imported("torch", lambda: self._start(_TORCH_INSTRUMENTS)))
        self._start(_INSTRUMENTS)

    def _start(self, package: str) -> None:
        for kind in _find(package):
            if self._auto or not kind.needs_auto:
                self._instruments.append(instrument := kind(self._context))
                with instrument.guarded():
                    instrument.start()

    def _stop(self) -> None:
        for instrument in reversed(self._instruments):
            with instrument.guarded():
                instrument.stop()

    @uninterrupted()
    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        end = perf_counter_ns()
        try:
            self._undo.close()
        finally:
            clean_exit = isinstance(error, SystemExit) and not error.code
            ended_by = "" if not kind or clean_exit else kind.__name__
            finish(self._profile, self._record(end, ended_by))

    def _record(self, end: int, ended_by: str) -> Record:
        recorder = self._context.recorder
        assert self._started is not None
        draft = Draft(end, recorder.caller.rows(end))
        for instrument in self._instruments:
            if instrument.working:
                with instrument.guarded():
                    instrument.snapshot(draft)
        assembly = Assembly(recorder.lanes, recorder.start)
        for track in recorder.tracks[:]:
            assembly.add(track, draft.caller if track is recorder.caller else track.rows(end))
            track.clear()
        del draft.caller
        if draft.sampled is not None:
            assembly.add_sampled(draft.sampled, end - recorder.start)
        for index, record in recorder.ranks:
            assembly.add_rank(index, record, self._started)
        loads = (Load(code, draft.cores[code], draft.gil.get(code)) for code in sorted(draft.cores))
        return Record(
            wall=(end - recorder.start) / 1e9,
            started=self._started,
            machine=_machine(),
            **assembly.fields(loads),
            **draft.fields,
            frames=self._context.stacks.frames(),
            repeats=tuple(draft.repeats),
            feeds=tuple(recorder.feeds),
            scoring=recorder.scoring,
            ended_by=ended_by,
        )


def _find(package: str) -> list[type[Instrument]]:
    try:
        return subclasses_in(package, Instrument)  # type: ignore[type-abstract]
    except Exception as error:
        warn_of_failure("all but your own phases", error)
        return []


def _outside_contextlib(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__") == "contextlib" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _machine() -> Machine:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "cuda"):
        return Machine(cpu_name(), usable_cores(), 1, python=platform.python_version())
    return Machine(
        cpu_name(),
        usable_cores(),
        torch.get_num_threads(),
        torch.cuda.get_device_name() if torch.cuda.is_initialized() else "",
        str(torch.__version__),
        platform.python_version(),
    )
