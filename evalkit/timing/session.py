"""`profiling()`: starts the instruments, and turns what they saw into a `Profile`."""

import contextlib
import platform
import sys
import threading
import time
from collections.abc import Iterable
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar

from evalkit.base.errors import InputError
from evalkit.base.interrupts import uninterrupted
from evalkit.base.machine import cpu_name, queued_seconds, usable_cores
from evalkit.timing.assemble import Assembly
from evalkit.timing.lines import LineTracer
from evalkit.timing.patches import when_imported
from evalkit.timing.probe import CallerProbe
from evalkit.timing.profile import Profile
from evalkit.timing.reads import ReadWatcher
from evalkit.timing.record import Load, Machine, Record
from evalkit.timing.recorder import Active, Recorder
from evalkit.timing.sampler import Sampler
from evalkit.timing.stacks import StackTable
from evalkit.timing.training import TrainingClock

if TYPE_CHECKING:
    from evalkit.timing.hooks import TorchWatcher


def profiling(*, auto: bool = True, lines: Iterable[Any] = ()) -> "Session":
    """Profile a `with` block. The `Profile` that it gives can be read once the block has ended.

    With `auto`, code without `timed` phases is profiled too: DataLoader waits, model calls and
    metrics are recognised, and a stack sampler names the lines behind the rest. `lines` are
    functions to time line by line, which slows them down.
    """
    targets = [lines] if callable(lines) or isinstance(lines, str) else list(lines)
    return Session(auto, LineTracer(targets) if targets else None)


class Session:
    # Patches nest, so they can only be undone in order, and so by one thread.
    _patchers: ClassVar[list[int]] = []

    def __init__(self, auto: bool, tracer: LineTracer | None) -> None:
        self._auto, self._tracer = auto, tracer
        self._profile = Profile()
        self._undo = contextlib.ExitStack()
        self._probe = CallerProbe()
        self._training = TrainingClock()
        self._stacks: StackTable | None = None
        self._reads: ReadWatcher | None = None
        self._watcher: TorchWatcher | None = None
        self._started: float | None = None

    def __enter__(self) -> Profile:
        if self._started is not None:
            raise InputError("A profile is recorded once. Call profiling() again for another.")
        self._queued = queued_seconds()
        self._started = time.time()
        self._recorder = recorder = Recorder(self._probe)
        recorder.tracer = self._tracer
        if self._auto:
            self._stacks = StackTable(_outside_contextlib(sys._getframe(1)))
        self._sampler = Sampler(recorder, self._probe, self._stacks)
        recorder.caller.revise = self._sampler.track.revise = self._training.relabel
        try:
            self._install(self._undo)
        except BaseException:  # also a Ctrl-C that was held back, as `__exit__` will not be called
            self._undo.close()
            raise
        return self._profile

    @uninterrupted()
    def _install(self, undo: contextlib.ExitStack) -> None:
        if self._stacks is not None and set(self._patchers) <= {threading.get_ident()}:
            self._patchers.append(threading.get_ident())
            undo.callback(self._patchers.pop)
            self._reads = ReadWatcher(self._stacks)
            self._reads.install(undo)
        torch_patches = undo.enter_context(contextlib.ExitStack())
        undo.enter_context(when_imported("torch", lambda: self._attach(torch_patches)))
        Active.add(self._recorder)
        undo.callback(Active.remove, self._recorder)
        self._sampler.start()
        undo.callback(self._sampler.stop)
        if self._tracer is not None:
            undo.enter_context(self._tracer.this_thread())

    def _attach(self, undo: contextlib.ExitStack) -> None:
        self._probe.attach()
        if self._reads is not None and self._stacks is not None:
            from evalkit.timing.hooks import TorchWatcher

            self._watcher = TorchWatcher(self._recorder, self._stacks, self._training)
            self._watcher.install(undo)

    @uninterrupted()
    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        end = perf_counter_ns()
        try:
            self._undo.close()
        finally:
            clean_exit = isinstance(error, SystemExit) and not error.code
            self._profile._finish(
                self._record(end, "" if not kind or clean_exit else kind.__name__)
            )

    def _record(self, end: int, ended_by: str) -> Record:
        recorder, sampler, device = self._recorder, self._sampler, self._probe.device
        assert self._started is not None
        queued = [now - self._queued.get(thread, 0.0) for thread, now in queued_seconds().items()]
        caller = recorder.caller.rows(end)
        if device is not None:
            with contextlib.suppress(RuntimeError):  # after a CUDA error, the host's times remain
                caller = device.finish(recorder.remote_track(f"cuda:{device.index}", "gpu"), caller)
        reads = list(self._reads.repeats(caller, end)) if self._reads else []
        assembly = Assembly(recorder.lanes, recorder.start)
        for track in recorder.tracks[:]:
            assembly.add(track, caller if track is recorder.caller else track.rows(end))
            track.clear()
        del caller
        if self._auto:
            assembly.add_sampled(sampler.track, end - recorder.start)
        for index, record in recorder.ranks:
            assembly.add_rank(index, record, self._started)
        return Record(
            wall=(end - recorder.start) / 1e9,
            started=self._started,
            machine=_machine(),
            **assembly.fields(self._loads()),
            samples=sampler.samples(),
            frames=self._stacks.finish() if self._stacks else (),
            model_calls=self._watcher.model_calls() if self._watcher else (),
            loader_workers=self._watcher.loader_workers if self._watcher else 0,
            repeats=(*reads, *sampler.builds()),
            lines=self._tracer.finish() if self._tracer else (),
            feeds=tuple(recorder.feeds),
            scoring=recorder.scoring,
            queued=max(0.0, sum(queued)),
            ended_by=ended_by,
        )

    def _loads(self) -> list[Load]:
        probe, sampler = self._probe, self._sampler
        return [
            Load(
                code,
                probe.cpu_ns[code] / probe.wall_ns[code]
                if probe.wall_ns[code]
                else sampler.cpu_ns[code] / max(sampler.seen_ns[code], 1),
                sampler.gil_ns[code] / sampler.seen_ns[code] if sampler.seen_ns[code] else None,
            )
            for code in sorted({*probe.wall_ns, *sampler.seen_ns})
        ]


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
