"""How long a serial loop would take with its metrics in the background.

A loop cannot beat the busiest of its resources: the calling thread, a worker, the cores, or the
GIL. Each strategy moves work between these, and adds the cost of handing batches over.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from evalkit.timing.record import Costs

# Seconds, measured by benchmarks/handover.py and benchmarks/forecast.py.
START = {"thread": 0.001, "process": 0.03}  # a worker's start, first batch and end
SWITCH = 0.005  # how long Python lets one thread keep the GIL from another
_PASSING_THE_GIL = 1.1  # how much slower Python runs in several threads than in one
_SHARING_CORES = 0.15  # what is lost of the metrics' time, where they have no core to themselves


@dataclass(frozen=True)
class Work:
    """Seconds in all, of CPU, with the GIL held, and asleep."""

    wall: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0
    idle: float = 0.0

    @classmethod
    def of(cls, seconds: float, cores: float, gil: float) -> "Work":
        """From the cores that it kept busy, and the share of its time with the GIL."""
        return cls(1.0, cores, min(gil, cores), max(0.0, 1 - cores)) * seconds

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(seconds * factor for seconds in astuple(self)))


@dataclass(frozen=True)
class SerialLoop:
    caller: Work  # all but the metrics
    metrics: Mapping[str, Work]
    copies: Work
    in_order: Sequence[str]  # the metrics that one worker must own
    batches: int
    batch_bytes: int

    @property
    def scoring(self) -> Work:
        return sum(self.metrics.values(), self.copies)

    def in_background(self, strategy: str, workers: int, cores: int, costs: Costs) -> float:
        """Seconds, without the first start of a process."""
        batches, owned, scoring = self.batches, self.in_order, self.scoring
        workers = workers if len(owned) < len(self.metrics) else min(workers, len(owned))
        if not workers:
            return self.caller.wall + scoring.wall + START[strategy]
        each = costs.thread if strategy == "thread" else costs.process
        handing = batches * (each + self.batch_bytes * costs.per_byte)
        caller = self.caller + Work(handing, handing, batches * each)

        threads = max(1, cores // workers)  # a metric that used more than these slows down
        copy = self.copies.wall / len(self.metrics)
        alone = {name: max(it.wall, it.cpu / threads) + copy for name, it in self.metrics.items()}
        one_call = sum(alone.values()) / batches
        shared = sum(seconds for name, seconds in alone.items() if name not in owned) / batches
        lanes = [sum(alone[name] for name in owned[slot::workers]) for slot in range(workers)]
        busiest = max(*lanes, sum(lanes) / workers + shared * math.ceil(batches / workers))
        last_call = max(shared, max(lanes) / batches)
        crowded = caller.cpu > (cores - 0.5) * caller.wall
        cpu = caller.cpu + scoring.cpu * (1 + _SHARING_CORES if crowded else 1)
        bounds = [
            caller.wall + last_call,
            caller.wall / batches + busiest,
            cpu / cores + one_call / (2 * workers),
        ]
        if strategy == "thread":
            passing = _PASSING_THE_GIL if workers > 1 and caller.idle < 0.5 * scoring.gil else 1.0
            bounds.append((caller.gil + scoring.gil) * passing + caller.wall / batches)
            bounds.append(caller.wall + max(held_up(caller, scoring, batches), last_call))
        return max(bounds) + START[strategy] * workers


def held_up(caller: Work, other: Work, batches: int) -> float:
    """How long `caller` waits for a thread that does `other`.

    Every torch operation gives up the GIL and may wait a whole switch interval to get it back,
    so a real model stands still while Python runs beside it. One that only waits asks seldom.
    """
    held = other.gil if other.gil > 0.5 * other.cpu else 0.0
    busy = caller.cpu > 0.25 * caller.wall
    return max(0.0, held - caller.idle) if busy else min(held, batches * SWITCH)
