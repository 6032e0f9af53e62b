"""How many cores the process keeps busy in each phase, and how long its threads wait for one."""

from collections import Counter
from time import process_time_ns

from evalkit.base.machine import queued_seconds
from evalkit.recording.instrument import Draft, Instrument


class CpuTime(Instrument):
    measures = "CPU use"

    def start(self) -> None:
        self._cpu_ns: Counter[int] = Counter()
        self._wall_ns: Counter[int] = Counter()
        self._queued = queued_seconds()
        self.context.probes.add(self)

    def begin_span(self, code: int) -> int:
        return process_time_ns()

    def end_span(self, code: int, began: int, nanoseconds: int) -> None:
        self._cpu_ns[code] += process_time_ns() - began
        self._wall_ns[code] += nanoseconds

    def snapshot(self, draft: Draft) -> None:
        draft.cores |= {
            code: self._cpu_ns[code] / ns for code, ns in list(self._wall_ns.items()) if ns
        }
        waits = (now - self._queued.get(thread, 0.0) for thread, now in queued_seconds().items())
        draft.fields["queued"] = max(0.0, sum(waits))
