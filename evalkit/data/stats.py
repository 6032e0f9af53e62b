"""What a pass over a background source reports: to logging, to `stats` and to the Profile."""

import logging
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np
import torch

from evalkit.batches.counting import count_samples
from evalkit.batches.packing import pack
from evalkit.timing.labels import printable
from evalkit.timing.record import Feed
from evalkit.timing.recorder import MAX_FEEDS, Active

log = logging.getLogger("evalkit.feeding")

_POINTS = 512
_LOG_EVERY_NS = 10**10
_WEIGHTLESS = frozenset({int, float, bool, type(None)})


@dataclass(frozen=True)
class FeedStats:
    """One pass so far. A batch whose size is unclear counts as one sample."""

    name: str
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    blocked_full: float = 0.0  # producers waited for the consumer, summed over producers
    blocked_empty: float = 0.0  # the consumer waited for a producer
    depth: tuple[tuple[float, int], ...] = ()  # (seconds into the pass, items queued)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    def __repr__(self) -> str:
        queued = sum(depth for _, depth in self.depth) / max(len(self.depth), 1)
        return (
            f"{self.name}: {self.batches} batches in {self.seconds:.2f} s, "
            f"{self.samples_per_second:.0f} samples/s, mean queue depth {queued:.1f}; blocked "
            f"{self.blocked_full:.2f} s on full and {self.blocked_empty:.2f} s on empty"
        )


def measure(item: Any) -> tuple[int, int]:
    """An item's bytes and samples. The usual shapes are handled without a general walk."""
    kind = type(item)
    if kind in _WEIGHTLESS:
        return 0, 1
    fields = item if kind is tuple or kind is list else item.values() if kind is dict else (item,)
    nbytes, samples = 0, 1
    try:
        for part in fields:
            if type(part) is not torch.Tensor and type(part) is not np.ndarray:
                break
            nbytes += part.nbytes
        else:
            return nbytes, part.shape[0] if nbytes else samples
    except (IndexError, RuntimeError):  # a scalar, or a sparse tensor
        pass
    return pack(item).nbytes, count_samples(*fields) or samples


class Meter:
    def __init__(self, name: str) -> None:
        self.batches = self.samples = self.empty_ns = 0
        self.next_look = 0  # the batch at which the queue's depth is next wanted
        self.full_ns: list[int] = []  # an entry for each producer, which alone writes to it
        self._name = name
        self._began = self._logged = perf_counter_ns()
        self._ended: int | None = None
        self._depth: list[tuple[int, int]] = []
        self._stride = 1

    def look(self, depth: int) -> None:
        now = perf_counter_ns()
        self._depth.append((now, depth))
        if len(self._depth) >= _POINTS:  # half as often from here on, so that memory is bounded
            self._depth, self._stride = self._depth[::2], self._stride * 2
        self.next_look = self.batches + self._stride
        if now - self._logged > _LOG_EVERY_NS:
            self._logged = now
            log.info("%s", self.stats())

    def stats(self) -> FeedStats:
        return FeedStats(
            self._name,
            self.batches,
            self.samples,
            ((self._ended or perf_counter_ns()) - self._began) / 1e9,
            sum(self.full_ns) / 1e9,
            self.empty_ns / 1e9,
            tuple(((at - self._began) / 1e9, depth) for at, depth in self._depth),
        )

    def end(self) -> None:
        if self._ended is not None:
            return
        self._ended = perf_counter_ns()
        stats = self.stats()
        log.info("%s", stats)
        for recorder in Active.recorders:
            depth = tuple(((at - recorder.start) / 1e9, queued) for at, queued in self._depth)
            times = stats.seconds, stats.blocked_full, stats.blocked_empty
            recorder.feeds.append(Feed(printable(self._name), stats.samples, *times, depth))
            del recorder.feeds[:-MAX_FEEDS]
