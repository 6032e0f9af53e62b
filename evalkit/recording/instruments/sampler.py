"""A thread that looks at the calling thread a hundred times a second."""

import random
import sys
import threading
import time
from collections import Counter
from time import perf_counter_ns
from types import FrameType

import numpy as np

from evalkit.base.frames import no_collection
from evalkit.recording.instrument import Draft, Instrument
from evalkit.recording.stacks import StackTable
from evalkit.timing.labels import LABELS, code_of, printable
from evalkit.timing.record import (
    CALLER,
    SAMPLE_SECONDS,
    SPAN,
    UNACCOUNTED,
    Label,
    Repeats,
    Rows,
    Sample,
    Stack,
)
from evalkit.timing.track import CODE, NESTED, START, Track

INTERVAL_NS = round(SAMPLE_SECONDS * 1e9)
MAX_STACKS = 20_000
_SETTLE_AT = 10_000
_NAP = 0.0002
_LATE_NAP_NS = 2_000_000
_LATE_TICK_NS = 4_000_000
# Python hands the GIL over after 5 ms. Any shorter stretch of pure Python would then be blamed on
# the next torch call, so the interval is shortened while no other lane could be affected by it.
_QUICK_SWITCH = 0.0002

UNRECOGNISED = code_of(Label(UNACCOUNTED, source="sampled"))


class Sampler(Instrument):
    """Measures how much each label holds the GIL and, with `auto`, where the time goes.

    Time that no span covers is shared out among the phases recognised on the stack, in `track`.
    """

    measures = "hotspots, and the time of code outside the phases"
    _usual_switch = sys.getswitchinterval()  # shared, as profiles may overlap

    def start(self) -> None:
        self._recorder = self.context.recorder
        self._stacks = self.context.stacks if self.context.auto else None
        self.track = Track(CALLER)
        self.track.revise = self.context.training.relabel
        self._seen_ns: Counter[int] = Counter()
        self._gil_ns: Counter[int] = Counter()
        self._cpu_ns: Counter[int] = Counter()  # coarse: for labels that have no spans to probe
        self._cpu = time.process_time_ns()
        self._target = threading.get_ident()
        self._fresh: list[tuple[Stack, int, int, int]] = []
        self._samples: Counter[tuple[Stack, str]] = Counter()
        self._builds: Counter[tuple[Stack, str]] = Counter()
        self._constructor: FrameType | None = None
        self._shared_out = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evalkit sampler", daemon=True)
        self._thread.start()
        self.undo.callback(self._join)

    def _join(self) -> None:
        self._stop.set()
        self._thread.join()
        self._constructor = None

    def snapshot(self, draft: Draft) -> None:
        self._settle()
        for code, seen in self._seen_ns.items():
            draft.cores.setdefault(code, self._cpu_ns[code] / max(seen, 1))
            draft.gil[code] = self._gil_ns[code] / max(seen, 1)
        draft.sampled = self.track if self._stacks is not None else None
        draft.repeats += self._repeated_builds()
        draft.fields["samples"] = tuple(Sample(*key, ns / 1e9) for key, ns in self._samples.items())

    def _set_switch(self, quick: bool) -> None:
        current = sys.getswitchinterval()
        if abs(current - _QUICK_SWITCH) > 2e-6:
            Sampler._usual_switch = current  # the profiled code may have chosen its own
            if quick:
                sys.setswitchinterval(_QUICK_SWITCH)
        elif not quick:
            sys.setswitchinterval(self._usual_switch + 5e-7)  # it is truncated to microseconds

    def _run(self) -> None:
        with self.guarded():
            self._sample_until_stopped()
        if self._stacks is not None:
            self._set_switch(quick=False)

    def _sample_until_stopped(self) -> None:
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
        self._seen_ns[code] += elapsed
        before, self._cpu = self._cpu, time.process_time_ns()
        self._cpu_ns[code] += self._cpu - before
        if held:
            self._gil_ns[code] += elapsed
            for listener in self.context.on_python:
                listener(perf_counter_ns())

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

    def _repeated_builds(self) -> list[Repeats]:
        """Constructors that ran again and again, and slowly enough to be caught at it."""
        merged: Counter[tuple[Stack, str]] = Counter()
        for (stack, name), times in self._builds.items():
            merged[stack[:-1], name] += times  # whichever line of the constructor was running
        return [
            Repeats("object", stack, printable(name), times, times - 1)
            for (stack, name), times in merged.items()
            if times > 1
        ]
