"""CUDA events around spans, and their times on the host's clock.

The two clocks drift apart. So once a second an event goes to a stream that has no work, where it
happens at once, and that ties them together again without a wait.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch.cuda import Event, Stream

_HARVEST_AT = 128
_TIE_EVERY_NS = 10**9


@dataclass(slots=True)
class Mark:
    code: int
    start: int  # on the host's clock
    first: "Event"
    last: "Event"  # the first again, until the span has ended
    end: int = 0  # when the host had queued that


class DeviceClock:
    """For the calling thread's spans, on the device that is current now."""

    def __init__(self, cuda: Any, host_time: Callable[[], int]) -> None:
        self._cuda, self._now = cuda, host_time
        self.index: int = cuda.current_device()
        self._idle: Stream = cuda.Stream(self.index)
        self._pending: deque[Mark] = deque()
        self._read: list[tuple[int, ...]] = []
        self._pending_ties: deque[tuple[int, Event]] = deque()
        self._ties: list[tuple[int, int]] = []  # the device's time, and the host's
        self._tie()
        self._reference, self._reference_ns = self._pending_ties[0][1], 0

    @property
    def count(self) -> int:
        return len(self._read)

    def _event(self, stream: "Stream | None" = None) -> "Event":
        event: Event = self._cuda.Event(enable_timing=True)
        event.record(stream or self._cuda.current_stream(self.index))
        return event

    def _tie(self) -> None:
        self._tied_at = self._now()
        self._pending_ties.append((self._tied_at, self._event(self._idle)))

    def begin(self, code: int) -> Mark:
        if self._now() - self._tied_at > _TIE_EVERY_NS:
            self._tie()
        return Mark(code, self._now(), event := self._event(), event)

    def end(self, mark: Mark) -> None:
        mark.last, mark.end = self._event(), self._now()
        self._pending.append(mark)
        if len(self._pending) >= _HARVEST_AT and self._reference.query():
            self._harvest()

    def _time_of(self, event: "Event") -> int:
        return self._reference_ns + round(self._reference.elapsed_time(event) * 1e6)

    def _harvest(self) -> None:
        """`elapsed_time` is a float32, so the reference moves along to keep differences small."""
        ties, marks = self._pending_ties, self._pending
        while ties and ties[0][1].query():
            host, event = ties.popleft()
            self._reference, self._reference_ns = event, self._time_of(event)
            self._ties.append((self._reference_ns, host))
        while marks and marks[0].last.query() and marks[0].first.query():
            mark = marks.popleft()
            first = self._time_of(mark.first)
            took = max(0, round(mark.first.elapsed_time(mark.last) * 1e6))
            self._read.append((mark.code, mark.start, mark.end, first, first + took))

    def finish(self) -> NDArray[np.int64]:
        """For each span: its label, and when its two events were queued and when they happened."""
        self._tie()
        self._cuda.synchronize(self.index)  # the run is over, so there is no overlap to destroy
        self._harvest()
        device, host = np.array(self._ties, np.int64).T
        # A tie that was held up gives too small an offset, so each takes its neighbours' largest.
        padded = np.pad(host - device, 1, "edge")
        offsets = np.max([padded[:-2], padded[1:-1], padded[2:]], 0)
        marks = np.array(self._read, np.int64).reshape(-1, 5)
        drift = np.interp(marks[:, 3:], device, offsets - offsets[0])
        marks[:, 3:] += offsets[0] + drift.astype(np.int64)
        return marks
