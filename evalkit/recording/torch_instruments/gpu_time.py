"""GPU time from CUDA events, read only once they have happened.

An event is recorded where a span begins and where it ends. The time between the two is what the
span's kernels took. The first event also shows when the work queued before the span had finished:
if that is inside the span, and the host ran no Python until then, the host was waiting for it.
"""

from array import array
from time import perf_counter_ns
from typing import Any

import numpy as np
from torch import cuda

from evalkit.recording.device_clock import DeviceClock, Mark
from evalkit.recording.instrument import Draft, Instrument
from evalkit.timing.labels import LABELS
from evalkit.timing.phases import Wait
from evalkit.timing.record import SPAN, Rows
from evalkit.timing.track import MAX_SPANS, Track

_SHORTEST_WAIT_NS = 200_000  # below this, the two clocks cannot be told apart
_QUEUES_WORK = ("predict", "training")


class GpuTime(Instrument):
    """Waits for the program to initialise CUDA, and never does so itself.

    While a graph is being captured it makes no CUDA call, as that would break the capture.
    """

    measures = "GPU times"
    goes_first = True

    def start(self) -> None:
        self._clock: DeviceClock | None = None
        self._looks = array("q")  # the time of each sample, and whether the host was running Python
        self.context.probes.add(self)

    def begin_span(self, code: int) -> Mark | None:
        if not cuda.is_initialized():
            return None
        self.context.probes.always = True  # launching kernels is brief, however long they run
        if cuda.is_current_stream_capturing():
            return None
        if self._clock is None:
            self._clock = DeviceClock(cuda, perf_counter_ns)
            self.context.on_look.append(self._note_a_look)
        return self._clock.begin(code) if self._clock.count < MAX_SPANS // 4 else None

    def end_span(self, code: int, mark: Mark, nanoseconds: int) -> None:
        if self._clock is not None and not cuda.is_current_stream_capturing():
            self._clock.end(mark)

    def _note_a_look(self, now: int, runs_python: bool) -> None:
        if len(self._looks) < 2 * MAX_SPANS:
            self._looks.extend((now, runs_python))

    def snapshot(self, draft: Draft) -> None:
        # Reading the events would stall a run that goes on.
        if self._clock is None or not draft.final or cuda.is_current_stream_capturing():
            return
        lane = self.context.recorder.remote_track(f"cuda:{self._clock.index}", "gpu")
        caller = np.sort(draft.caller, order="start")
        spans, ends = _stretches_behind_the_device(self._clock.finish(), caller, lane)
        looks = np.array(self._looks[:], np.int64).reshape(-1, 2)
        draft.caller = np.concatenate([caller, _split_off_waits(caller, spans, ends, looks)])
        draft.device = lane.rows()


def _stretches_behind_the_device(marks: Rows, caller: Rows, lane: Track) -> tuple[Rows, Rows]:
    """Fills the GPU's lane. Gives the spans in which earlier kernels ended, and when they did."""
    found = []
    for code, began, queued, first, last in marks.tolist():
        at, phase = int(np.searchsorted(caller["start"], began)), LABELS[code].phase
        if at == len(caller) or caller["label"][at] != code:
            continue
        _, _, depth, start, end, own = caller[at].item()
        # On an idle device the events follow the host, and say nothing about kernels.
        if phase in _QUEUES_WORK or last - max(first, queued) > _SHORTEST_WAIT_NS:
            lane.add(code, first, last, last - first, depth)
        blocked = min(first - start, own)
        waited = first <= end + _SHORTEST_WAIT_NS and blocked > _SHORTEST_WAIT_NS
        if waited and phase not in (*_QUEUES_WORK, "wait"):
            found.append((at, start + blocked))
    spans, ends = np.array(found, np.int64).reshape(-1, 2).T
    return spans, ends


def _split_off_waits(caller: Rows, spans: Rows, ends: Rows, looks: Any) -> Rows:
    """A stretch may be too short for a sample, so all those of one label are judged together."""
    waits, starts = np.zeros(len(spans), SPAN), caller["start"][spans]
    first, last = (np.searchsorted(looks[:, 0], it) for it in (starts, ends))
    in_python = np.append(0, np.cumsum(looks[:, 1]))
    for code in np.unique(labels := caller["label"][spans]):
        own = labels == code
        seen = (last - first)[own].sum()
        python = (in_python[last] - in_python[first])[own].sum() / max(seen, 1)
        waits["own"][own] = (ends - starts)[own] * (1 - python) * (python < 0.5)
    waits["label"], waits["depth"] = Wait.device.code, caller["depth"][spans] + 1
    waits["start"], waits["end"] = ends - waits["own"], ends
    caller["own"][spans] -= waits["own"]
    return waits[waits["own"] > 0]
