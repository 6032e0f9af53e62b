"""GPU time from CUDA events, read only once they have happened.

An event is recorded where a span begins and where it ends. The time between the two is what the
span's kernels took. The first event also shows when the work queued before the span had finished:
if that is inside the span, and the host ran no Python until then, the host was waiting for it.
"""

from collections import deque
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np
from torch import cuda

from evalkit.recording.instrument import Draft, Instrument
from evalkit.timing.labels import LABELS
from evalkit.timing.phases import Wait
from evalkit.timing.track import MAX_SPANS, Track

_SHORTEST_WAIT_NS = 200_000  # below this, the two clocks cannot be told apart
_HARVEST_AT = 128
_QUEUES_WORK = ("predict", "training")


@dataclass(slots=True)
class Mark:
    code: int
    start: int
    first: Any
    last: Any = None
    ran_at: int = 0  # when the sampler first saw the host running Python in this span


class GpuTime(Instrument):
    """Waits for the program to initialise CUDA, and never does so itself."""

    measures = "GPU times"

    def start(self) -> None:
        self._timer: _DeviceTimer | None = None
        self.context.probes.add(self)

    def begin_span(self, code: int) -> Mark | None:
        if self._timer is None and cuda.is_initialized():
            self._timer = _DeviceTimer()
            self.context.probes.always = True  # launching kernels is brief, however long they run
            self.context.on_python.append(self._timer.saw_python)
        return self._timer.begin(code) if self._timer else None

    def end_span(self, code: int, mark: Mark, nanoseconds: int) -> None:
        assert self._timer is not None
        self._timer.end(mark)

    def snapshot(self, draft: Draft) -> None:
        if self._timer is not None and draft.final:  # reading the events would stall the run
            lane = self.context.recorder.remote_track(f"cuda:{self._timer.index}", "gpu")
            draft.caller = self._timer.finish(lane, draft.caller)


class _DeviceTimer:
    """Times the spans of the calling thread on the current device."""

    def __init__(self) -> None:
        self.index: int = cuda.current_device()
        self.open: list[Mark] = []
        self._pending: deque[Mark] = deque()
        self._reference = self._event()
        self._reference_ns = 0  # on the device's clock
        self._read: list[tuple[int, int, int, int, int]] = []

    def _event(self) -> Any:
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self.index))
        return event

    def begin(self, code: int) -> Mark | None:
        if len(self._read) >= MAX_SPANS // 4 or cuda.is_current_stream_capturing():
            return None
        self.open.append(Mark(code, perf_counter_ns(), self._event()))
        return self.open[-1]

    def end(self, mark: Mark) -> None:
        self.open = [other for other in self.open if other is not mark]
        if cuda.is_current_stream_capturing():
            return
        mark.last = self._event()
        self._pending.append(mark)
        if len(self._pending) >= _HARVEST_AT:
            self._harvest()

    def saw_python(self, now: int) -> None:
        for mark in self.open:
            mark.ran_at = mark.ran_at or now

    def _clock(self, event: Any) -> int:
        return self._reference_ns + round(self._reference.elapsed_time(event) * 1e6)

    def _harvest(self) -> None:
        while self._pending and self._pending[0].last.query() and self._pending[0].first.query():
            mark = self._pending.popleft()
            first, last = self._clock(mark.first), self._clock(mark.last)
            self._read.append((mark.code, mark.start, mark.ran_at, first, last))
            if not self.open:  # elapsed_time is a float32: keep the differences small
                self._reference, self._reference_ns = mark.last, last

    def finish(self, lane: Track, caller: Any) -> Any:
        """Fill the GPU's `lane`, and return the `caller`'s rows with its waits split off."""
        cuda.synchronize(self.index)  # the run is over, so there is no overlap to destroy
        anchor = self._event()
        anchor.synchronize()
        now = perf_counter_ns()
        self._harvest()
        offset = now - self._clock(anchor)
        caller = np.sort(caller, order="start")
        waits = []
        for code, began, ran_at, first, last in self._read:
            first, last = first + offset, max(first, last) + offset
            at = int(np.searchsorted(caller["start"], began))
            phase = LABELS[code].phase
            if at == len(caller) or caller["label"][at] != code:
                continue
            _, _, depth, start, end, own = caller[at].item()
            # On an idle device the events follow the host, and say nothing about kernels.
            if phase in _QUEUES_WORK or (last > end and last - first > _SHORTEST_WAIT_NS):
                lane.add(code, first, last, last - first, depth)
            blocked = min(first - start, own)
            waited = first <= end + _SHORTEST_WAIT_NS and not 0 < ran_at < first
            if waited and blocked > _SHORTEST_WAIT_NS and phase not in (*_QUEUES_WORK, "wait"):
                caller["own"][at] -= blocked
                waits.append((0, Wait.device.code, depth + 1, start, start + blocked, blocked))
        return np.concatenate([caller, np.array(waits, caller.dtype)])
