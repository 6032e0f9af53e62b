"""How many cores the process keeps busy in each phase, and how long its threads wait for one."""

import os
from collections import Counter
from time import process_time_ns

import psutil

from evalkit.base.system.machine import queued_seconds
from evalkit.recording.instrument import Draft, Instrument
from evalkit.timing.labels import LABELS

# Beside busy threads, reading the process's clock takes tens of microseconds.
_SHORT_NS, _ONE_IN = 2_000_000, 16  # so after a short span, most of its kind are passed over


class CpuTime(Instrument):
    measures = "CPU use"

    def start(self) -> None:
        self._cpu_ns: Counter[int] = Counter()
        self._wall_ns: Counter[int] = Counter()
        self._probed: Counter[int] = Counter()
        self._to_skip: Counter[int] = Counter()
        self._queued, self._system = queued_seconds(), 0.0
        self._of_others = _of_others()
        self.context.probes.add(self)

    def begin_span(self, code: int) -> tuple[int, float | None] | None:
        if self._to_skip[code]:
            self._to_skip[code] -= 1
            return None
        is_model = LABELS[code].phase == "predict"
        return process_time_ns(), os.times().system if is_model else None

    def end_span(self, code: int, token: tuple[int, float | None], nanoseconds: int) -> None:
        began, system = token
        if system is not None:
            self._system += os.times().system - system
        self._cpu_ns[code] += process_time_ns() - began
        self._wall_ns[code] += nanoseconds
        self._probed[code] += 1
        if nanoseconds < _SHORT_NS and self._probed[code] > _ONE_IN:
            self._to_skip[code] = _ONE_IN

    def snapshot(self, draft: Draft) -> None:
        draft.cores |= {
            code: self._cpu_ns[code] / ns for code, ns in list(self._wall_ns.items()) if ns
        }
        in_model = sum(ns for it, ns in list(self._cpu_ns.items()) if LABELS[it].phase == "predict")
        draft.fields["system_share"] = min(1.0, self._system * 1e9 / max(in_model, 1))
        waits = (now - self._queued.get(thread, 0.0) for thread, now in queued_seconds().items())
        # Our own threads also wait for each other.
        draft.fields["queued"] = max(0.0, min(sum(waits), _of_others() - self._of_others))


def _of_others() -> float:
    """The CPU seconds of all other processes so far, and of other virtual machines."""
    every, own = psutil.cpu_times(), os.times()
    busy = sum(getattr(every, it, 0.0) for it in ("user", "nice", "system", "steal"))
    return busy - own.user - own.system
