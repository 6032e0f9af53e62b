"""A thread that looks at the calling thread a hundred times a second."""

import random
import sys
import threading
import time
from collections import Counter
from time import perf_counter_ns
from types import FrameType

import numpy as np

from evalkit.timing.frames import no_collection
from evalkit.timing.labels import LABELS, code_of, printable
from evalkit.timing.probe import CallerProbe
from evalkit.timing.record import CALLER, SPAN, UNACCOUNTED, Label, Repeats, Rows, Sample, Stack
from evalkit.timing.recorder import Recorder
from evalkit.timing.stacks import StackTable
from evalkit.timing.track import CODE, NESTED, START, Track

INTERVAL_NS = 10_000_000
MAX_STACKS = 20_000
_SETTLE_AT = 10_000
_NAP = 0.0002
_LATE_NAP_NS = 2_000_000
_LATE_TICK_NS = 4_000_000
# Python hands the GIL over after 5 ms. Any shorter stretch of pure Python would then be blamed on
# the next torch call, so the interval is shortened while no other lane could be affected by it.
_QUICK_SWITCH = 0.0002

UNRECOGNISED = code_of(Label(UNACCOUNTED, source="sampled"))


class Sampler:
    """Measures how much each label holds the GIL and, given `stacks`, where the time goes.

    Time that no span covers is shared out among the phases recognised on the stack, in `track`.
    """

    def __init__(self, recorder: Recorder, probe: CallerProbe, stacks: StackTable | None) -> None:
        self.track = Track(CALLER)
        self.seen_ns: Counter[int] = Counter()
        self.gil_ns: Counter[int] = Counter()
        self.cpu_ns: Counter[int] = Counter()  # coarse: for labels that have no spans to probe
        self._cpu = time.process_time_ns()
        self._recorder, self._probe, self._stacks = recorder, probe, stacks
        self._target = threading.get_ident()
        self._fresh: list[tuple[Stack, int, int, int]] = []
        self._samples: Counter[tuple[Stack, str]] = Counter()
        self._builds: Counter[tuple[Stack, str]] = Counter()
        self._constructor: FrameType | None = None
        self._shared_out = 0
        self._switch = sys.getswitchinterval()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evalkit sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()
        self._constructor = None
        if self._stacks is not None:
            self._set_switch(quick=False)

    def _set_switch(self, quick: bool) -> None:
        current = sys.getswitchinterval()
        if abs(current - _QUICK_SWITCH) > 2e-6:
            self._switch = current  # the profiled code may have chosen its own
            if quick:
                sys.setswitchinterval(_QUICK_SWITCH)
        elif not quick:
            sys.setswitchinterval(self._switch + 5e-7)  # it is truncated to microseconds

    def _run(self) -> None:
        jitter = random.Random(0).uniform  # loops have rhythms
        previous = self._recorder.start
        while True:
            if self._stacks is not None:
                self._set_switch(quick=len(self._recorder.tracks) == 1)
            pause = int(INTERVAL_NS * jitter(0.7, 1.3))
            due = perf_counter_ns() + pause
            if self._stop.wait(pause / 1e9):
                return
            now = perf_counter_ns()
            self._tick(now, due, now - previous)
            previous = now

    def _tick(self, now: int, due: int, elapsed: int) -> None:
        with no_collection():
            frame = sys._current_frames().get(self._target)
            top = self._recorder.caller.stack[-1]
            code, position = top[CODE], frame and frame.f_lasti
            if self._stacks is not None:
                code = self._sample(self._stacks, frame, top, now, elapsed)
                self._set_switch(quick=False)

        # Outside the GIL a thread stays in one call, and lets us back in at once.
        if top[START] < due and now - due > _LATE_TICK_NS:
            held = True
        else:
            before = perf_counter_ns()
            time.sleep(_NAP)
            with no_collection():
                later = sys._current_frames().get(self._target)
            moved = later is not frame or (frame is not None and frame.f_lasti != position)
            held = moved or perf_counter_ns() - before > _LATE_NAP_NS
        self.seen_ns[code] += elapsed
        before, self._cpu = self._cpu, time.process_time_ns()
        self.cpu_ns[code] += self._cpu - before
        if held:
            self.gil_ns[code] += elapsed
            if self._probe.device is not None:
                self._probe.device.saw_python(perf_counter_ns())

    def _sample(
        self, stacks: StackTable, frame: FrameType | None, top: list[int], now: int, elapsed: int
    ) -> int:
        code, covered = top[CODE], top[NESTED]
        walk = stacks.walk(frame)
        if code < 0:
            code = code_of(walk.role) if walk.role else UNRECOGNISED
            uncovered = now - top[START] - covered
            share = min(uncovered - self._shared_out, elapsed + 2 * INTERVAL_NS)
            if share > 0:
                self._shared_out = uncovered
                self.track.add(code, now - share, now, share)
        if walk.constructor is not None and walk.constructor is not self._constructor:
            built = walk.constructor.f_code.co_qualname.removesuffix(".__init__")
            self._builds[walk.stack[: walk.constructor_depth + 1], built.rpartition(".")[2]] += 1
        self._constructor = walk.constructor  # held, so that the next one is another object
        self._fresh.append((walk.stack, code, now, elapsed))
        if len(self._fresh) >= _SETTLE_AT:
            self._settle()
        return code

    def _settle(self) -> None:
        """Sum the fresh samples by stack, now that it is known which of them were training."""
        rows: Rows = np.array([(0, code, 0, at, at, 0) for _, code, at, _ in self._fresh], SPAN)
        if self.track.revise is not None:
            self.track.revise(rows)
        for (stack, _, _, weight), code in zip(self._fresh, rows["label"].tolist(), strict=True):
            phase = LABELS[code].phase
            while (
                len(self._samples) >= MAX_STACKS and stack and (stack, phase) not in self._samples
            ):
                stack = stack[:-1]
            self._samples[stack, phase] += weight
        self._fresh.clear()

    def samples(self) -> tuple[Sample, ...]:
        self._settle()
        return tuple(Sample(*key, ns / 1e9) for key, ns in self._samples.items())

    def builds(self) -> list[Repeats]:
        """Constructors that ran again and again, and slowly enough to be caught at it."""
        merged: Counter[tuple[Stack, str]] = Counter()
        for (stack, name), times in self._builds.items():
            merged[stack[:-1], name] += times  # whichever line of the constructor was running
        return [
            Repeats("object", stack, printable(name), times, times - 1)
            for (stack, name), times in merged.items()
            if times > 1
        ]
