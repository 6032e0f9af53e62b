"""A thread that looks at the calling thread a hundred times a second."""

import random
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Container
from time import perf_counter_ns
from types import FrameType

import numpy as np

from evalkit.base.system import gil
from evalkit.base.system.frames import at_one_moment, no_collection
from evalkit.recording.device_waits import Samples, is_host_work
from evalkit.recording.instrument import Draft, Instrument
from evalkit.recording.stacks import Walk
from evalkit.timing.labels import LABELS, code_of, printable
from evalkit.timing.phases import Wait
from evalkit.timing.record import (
    SAMPLE_SECONDS,
    SPAN,
    UNACCOUNTED,
    Label,
    Repeats,
    Rows,
    Sample,
    Stack,
)
from evalkit.timing.track import CODE, NESTED, START

INTERVAL_NS = round(SAMPLE_SECONDS * 1e9)
MAX_STACKS = 20_000
_MOST_SAMPLES = 2**19  # then every other one is dropped, and they are taken half as often
_AT, _ELAPSED, _UNCOVERED, _STACK, _LABEL, _HELD, _HELD_AT, _CPU = range(_COLUMNS := 8)
_LATE_TICK_NS = 4_000_000
_FIRST_NAPS = 16  # of each label; after them, every fourth sample has one
_QUICK_CALL_NS = 2_000_000  # from one model call to the next
_OF_A_QUICK_LOOP = 1 / 40  # of its time so far, between two samples

UNRECOGNISED = code_of(Label(UNACCOUNTED, source="sampled"))
_WAITING = code_of(Label("wait", Wait.device.label.name, "sampled"))


class Sampler(Instrument):
    """Measures how much each label holds the GIL and, with `auto`, where the time goes.

    The time that no span covers is shared out among the samples. They get their phases at the end.
    """

    measures = "hotspots, and the time of code outside the phases"

    def start(self) -> None:
        self._recorder = self.context.recorder
        self._stacks = self.context.stacks if self.context.auto else None
        self._log = array("q")
        self._slowdown, self._previous = 1, self._recorder.start
        self._cpu = time.process_time_ns()
        self._target = threading.get_ident()
        self._numbers: dict[tuple[Stack, Label | None], int] = {}  # of each stack, with its role
        self._builds: Counter[tuple[Stack, str]] = Counter()
        self._constructors: Container[FrameType] = ()
        self._shared_out = 0
        self._ticks: Counter[int] = Counter()  # by label
        self._held: dict[int, bool] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evalkit sampler", daemon=True)
        self._thread.start()
        self.undo.callback(self._join)

    def _join(self) -> None:
        self._stop.set()
        self._thread.join()
        self._constructors = ()

    def snapshot(self, draft: Draft) -> None:
        log = np.array(self._log[:], np.int64).reshape(-1, _COLUMNS)
        log = log[log[:, _AT] <= draft.end]
        if self._stacks is not None:
            stacks = list(self._numbers)
            log[:, _LABEL] = self._labels(log, stacks, draft)
            _even_out(log, draft, 2 * INTERVAL_NS * self._slowdown)
            draft.sampled = _spans(log[log[:, _UNCOVERED] > 0])
            draft.fields["samples"] = _summed(
                log, [stack for stack, _ in stacks], self._recorder.start
            )
            draft.repeats += self._repeated_builds()
        log[log[:, _LABEL] < 0, _LABEL] = UNRECOGNISED
        for code in np.unique(log[:, _LABEL]).tolist():
            own = log[log[:, _LABEL] == code]
            seen = max(int(own[:, _ELAPSED].sum()), 1)
            draft.cores.setdefault(
                code, int(own[:, _CPU].sum()) / seen
            )  # if no span has measured it
            draft.gil[code] = int(own[:, _HELD] @ own[:, _ELAPSED]) / seen

    def _labels(self, log: Rows, stacks: list[tuple[Stack, Label | None]], draft: Draft) -> Rows:
        """A sample inside a span has that span's label, unless the span was training."""
        covered = _spans(log)
        covered["label"] = np.where(log[:, _LABEL] < 0, UNRECOGNISED, log[:, _LABEL])
        self.context.training.relabel(covered)
        codes, free = covered["label"].astype(np.int64), log[:, _LABEL] < 0
        cases = np.column_stack([log[free, _STACK], draft.positions.situations(log[free, _AT])])
        different, inverse = np.unique(cases, axis=0, return_inverse=True)
        labels = [
            code_of(stacks[number][1] or draft.positions.label(stacks[number][0], *situation))
            for number, *situation in different.tolist()
        ]
        codes[free] = np.array(labels, np.int64)[inverse.reshape(-1)]
        looping = [
            draft.positions.is_in_a_loop(stacks[it[0]][0], it[1]) for it in different.tolist()
        ]
        draft.seen_in_a_loop = log[free, _AT][np.array(looping, bool)[inverse.reshape(-1)]]
        if draft.device is not None:
            may_wait = np.array([not self._is_host_work(it) for it, _ in stacks], bool)
            seen = Samples(log[:, _AT], log[:, _STACK], log[:, _HELD], log[:, _HELD_AT], codes)
            codes[free & may_wait[log[:, _STACK]] & seen.that_wait(draft.device)] = _WAITING
        return codes

    def _is_host_work(self, stack: Stack) -> bool:
        return is_host_work(stack, self.context.stacks, self.context.log)

    def _run(self) -> None:
        with self.guarded():
            self._sample_until_stopped()
        self._hurry(None)

    @property
    def _may_hurry(self) -> bool:
        """Only while no other lane could be affected by it."""
        return self._stacks is not None and len(self._recorder.tracks) == 1

    def _hurry(self, seconds: float | None) -> None:
        if self._stacks is not None:
            gil.SwitchInterval.set(seconds if self._may_hurry else None)

    def _sample_until_stopped(self) -> None:
        gil.wake_this_thread_on_time()
        jitter = random.Random(0).uniform  # or the samples could lock onto the loop's period
        log, quick_for = self.context.log, 0
        while True:
            self._hurry(gil.SOON)
            # Waking up costs a quick loop more, so its samples get rarer as it goes on.
            interval = min(max(quick_for * _OF_A_QUICK_LOOP, INTERVAL_NS), 4 * INTERVAL_NS)
            pause, calls = int(interval * self._slowdown * jitter(0.7, 1.3)), log.call_count
            due, blocked = perf_counter_ns() + pause, gil.times_blocked()
            if self._stop.wait(pause / 1e9):
                return
            if gil.times_blocked() == blocked + 1:  # it was not the GIL that made it late
                due = perf_counter_ns()
            is_quick = (log.call_count - calls) * _QUICK_CALL_NS > pause
            quick_for = quick_for + pause if is_quick else 0
            naps = is_quick and self._may_hurry  # even `SOON` is much of such a batch
            self._tick(due, gil.hurried_nap(jitter(gil.NAP, 4 * gil.NAP)) if naps else [])

    def _tick(self, due: int, nap: list[Callable[[], None]]) -> None:
        spans = self._recorder.caller.stack
        places, (*_, now, (*_, top), root) = at_one_moment(
            self._target, *nap, perf_counter_ns, spans.copy, spans[0].copy
        )
        self._hurry(None)
        elapsed, self._previous = now - self._previous, now
        code, (frame, position) = top[CODE], places[0] if places else (None, None)
        uncovered, number, stack = 0, 0, Stack()
        if self._stacks is not None:
            uncovered = self._share(now - root[START] - root[NESTED]) if code < 0 else 0
            with no_collection():
                walk = self._stacks.walk_another(places)
            number, stack = self._number(walk), () if walk.role else walk.stack
            if walk.stack != self.context.latest[0]:
                self.context.latest = walk.stack, now
            del walk
        del places

        ticks = self._ticks[code] = self._ticks[code] + 1
        if top[START] < due and now - due > _LATE_TICK_NS:
            self._held[code] = True
        elif ticks <= _FIRST_NAPS or ticks % 4 == 0 or self.context.on_look:
            self._held[code] = gil.is_held_by(self._target, frame, position)
        held = self._held[code]
        del frame
        before, self._cpu = self._cpu, time.process_time_ns()
        looked = perf_counter_ns()
        self._log.extend((now, elapsed, uncovered, number, code, held, looked, self._cpu - before))
        if len(self._log) >= _MOST_SAMPLES * _COLUMNS:
            kept = np.array(self._log[:]).reshape(-1, _COLUMNS)[1::2]
            kept[:, [_ELAPSED, _UNCOVERED, _CPU]] *= 2
            self._log, self._slowdown = array("q", kept.tobytes()), self._slowdown * 2
        for notify in self.context.on_look:
            notify(now, held or self._is_host_work(stack))
        for listener in self.context.on_tick:
            listener(now, elapsed)
        for reader in self.context.on_stack if not self.context.log.is_training else ():
            reader(stack)

    def _share(self, uncovered: int) -> int:
        """What this sample gets of all the time so far that no span covers."""
        share = max(0, uncovered - self._shared_out)
        self._shared_out += share
        return share

    def _number(self, walk: Walk) -> int:
        for frame, depth in walk.constructors.items():
            if frame not in self._constructors:
                built = frame.f_code.co_qualname.removesuffix(".__init__")
                self._builds[walk.stack[: depth + 1], built.rpartition(".")[2]] += 1
        self._constructors = walk.constructors  # kept alive, so that the next is another object
        stack = walk.stack
        while (
            len(self._numbers) >= MAX_STACKS and stack and (stack, walk.role) not in self._numbers
        ):
            stack = stack[:-1]
        return self._numbers.setdefault((stack, walk.role), len(self._numbers))

    def _repeated_builds(self) -> list[Repeats]:
        """Constructors that ran again and again, and slowly enough to be caught at it."""
        merged: Counter[tuple[Stack, str]] = Counter()
        for (stack, name), times in list(self._builds.items()):
            merged[stack[:-1], name] += times  # whichever line of the constructor was running
        return [
            Repeats("object", stack, printable(name), times, times - 1)
            for (stack, name), times in merged.items()
            if times > 1
        ]


def _even_out(log: Rows, draft: Draft, slack: int) -> None:
    """After many samples inside spans, the next one says little about the gaps between them.

    It keeps a usual share. In a validation loop, the rest goes to all of that loop's samples.
    """
    excess = np.maximum(log[:, _UNCOVERED] - log[:, _ELAPSED] - slack, 0)
    log[:, _UNCOVERED] -= excess
    in_loop = draft.positions.in_a_pass
    shares = log[:, _UNCOVERED] * in_loop(log[:, _AT])
    if shares.any():
        spare = excess[in_loop(log[:, _AT] - log[:, _ELAPSED])].sum()
        log[:, _UNCOVERED] += (shares * (spare / shares.sum())).astype(np.int64)


def _spans(log: Rows) -> Rows:
    rows = np.zeros(len(log), SPAN)
    rows["label"], rows["end"], rows["own"] = log[:, _LABEL], log[:, _AT], log[:, _UNCOVERED]
    rows["start"] = rows["end"] - rows["own"]
    return rows


def _summed(log: Rows, stacks: list[Stack], origin: int) -> tuple[Sample, ...]:
    phases = {name: at for at, name in enumerate(dict.fromkeys(it.phase for it in LABELS[:]))}
    numbers = {stack: at for at, stack in enumerate(stacks)}  # one stack may have several roles
    keys = np.array([numbers[it] for it in stacks], np.int64)[log[:, _STACK]] * len(phases)
    keys += np.array([phases.get(it.phase, 0) for it in LABELS[:]], np.int64)[log[:, _LABEL]]
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    lasts = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    times = ((log[:, _AT] - origin) / 1e9).clip(0).round(6)
    return tuple(
        Sample(
            stacks[log[first, _STACK]],
            LABELS[log[first, _LABEL]].phase,
            float(ns) / 1e9,
            (float(times[first]), float(times[last])),
        )
        for first, last, ns in zip(
            firsts, lasts, np.bincount(inverse, log[:, _ELAPSED]), strict=True
        )
    )
