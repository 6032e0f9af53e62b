"""What each strategy would take, worked out from one serial run.

A loop cannot beat the busiest of its resources: the calling thread, a worker, the cores, or the
GIL. Each strategy moves work between these, and adds the cost of handing batches over.
"""

import math
import operator
from collections import defaultdict
from dataclasses import astuple, dataclass

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.base.machine import default_workers
from evalkit.diagnosis.ledger import OUTSIDE_THE_LOOP, Entry, Ledger, is_metric
from evalkit.timing.phases import COPIES
from evalkit.timing.record import CALLER, Label, Record

# Seconds, measured by benchmarks/handover.py and benchmarks/forecast.py.
START = {"thread": 0.001, "process": 0.03}  # a worker's start, first batch and end
PER_BATCH = {"thread": 0.00008, "process": 0.00025, "prefetch": 0.00005}
PER_BYTE = 1 / 5e9
SWITCH = 0.005  # how long Python lets one thread keep the GIL from another


@dataclass(frozen=True)
class Work:
    """Seconds in all, of CPU, with the GIL held, and asleep."""

    wall: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0
    idle: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(seconds * factor for seconds in astuple(self)))


def is_serial(record: Record) -> bool:
    serial = record.scoring is None or record.scoring.strategy == "serial"
    return serial and not any(lane.kind == "rank" for lane in record.lanes)


def forecast(
    record: Record, workers: int | None = None, cores: int | None = None
) -> dict[str, float]:
    if not is_serial(record):
        raise InputError("A forecast needs the profile of a serial run. Use strategy='serial'.")
    return Forecaster(Ledger(record), workers, cores).forecast()


class Forecaster:
    def __init__(
        self, ledger: Ledger, workers: int | None = None, cores: int | None = None
    ) -> None:
        self._ledger, record = ledger, ledger.record
        self.cores = record.machine.cores if cores is None else whole_number("cores", cores)
        workers = default_workers(self.cores) if workers is None else workers
        self.workers = whole_number("workers", workers)
        self._batches = max(ledger.batches, 1)
        self._loop = ledger.stages()["in"]

        self.metrics: defaultdict[str, Work] = defaultdict(Work)
        self._data = self._copies = self._rest = Work()
        for entry in ledger.entries:
            phase, name = entry.label.phase, entry.label.name
            if entry.lane != CALLER or phase in OUTSIDE_THE_LOOP:
                continue
            if entry.label == COPIES.label:
                self._copies += self._work(entry)
            elif is_metric(entry.label):
                self.metrics[self._unit(name)] += self._work(entry)
            elif phase == "data" and name == "":
                self._data += self._work(entry)
            else:
                self._rest += self._work(entry)
        self.scoring = sum(self.metrics.values(), self._copies)  # what workers would take over
        # Whatever else the loop did is taken to be Python. A phase outside it is scaled away.
        others = max(0.0, self._loop - self.scoring.wall - self._data.wall)
        scale = min(1.0, others / self._rest.wall) if self._rest.wall else 0.0
        untimed = max(0.0, others - self._rest.wall)
        self._rest = self._rest * scale + Work(untimed, untimed, untimed)

    def _unit(self, name: str) -> str:
        """The members of an `Apply`, such as "m.dice", go to a worker as one metric."""
        scoring = self._ledger.record.scoring
        if (scoring is None and Label("", name).function) or not name:
            return ""  # plain code in the loop is one chain of work
        units = (*scoring.mergeable, *scoring.in_order) if scoring else ()
        return max((it for it in units if f"{name}.".startswith(f"{it}.")), key=len, default=name)

    def _work(self, entry: Entry) -> Work:
        load = self._ledger.loads.get(entry.code)
        cores = min(load.cores, self._ledger.record.machine.cores) if load else 1.0
        gil = load.gil if load and load.gil is not None else 1.0
        return Work(1.0, cores, min(gil, cores), max(0.0, 1 - cores)) * entry.seconds

    def forecast(self) -> dict[str, float]:
        wall = self._ledger.record.wall
        fixed = wall - self._loop
        return {
            "serial": wall,
            "thread": fixed + self._background("thread"),
            # A run that began with imports is a script, whose workers have to do them again.
            "process": fixed + self._background("process") + self._ledger.time("imports"),
            "prefetch": fixed + self._prefetched(),
        }

    def in_order(self) -> list[str]:
        """The metrics that one worker must own. Those of an unknown loop are taken to be such."""
        scoring = self._ledger.record.scoring
        return [name for name in self.metrics if not scoring or name not in scoring.mergeable]

    def _background(self, strategy: str) -> float:
        record, batches, owned = self._ledger.record, self._batches, self.in_order()
        workers = self.workers if len(owned) < len(self.metrics) else min(self.workers, len(owned))
        if not workers:
            return self._loop + START[strategy]
        outputs = max((calls.output_bytes for calls in record.model_calls), default=0)
        nbytes = record.scoring.batch_bytes if record.scoring else outputs
        handing = batches * (PER_BATCH[strategy] + nbytes * PER_BYTE)
        caller = self._data + self._rest + Work(handing, handing, batches * PER_BATCH[strategy])

        threads = max(1, self.cores // workers)  # a metric that used more than these slows down
        copy = self._copies.wall / len(self.metrics)
        alone = {name: max(it.wall, it.cpu / threads) + copy for name, it in self.metrics.items()}
        one_call = sum(alone.values()) / batches
        shared = sum(seconds for name, seconds in alone.items() if name not in owned) / batches
        lanes = [sum(alone[name] for name in owned[slot::workers]) for slot in range(workers)]
        busiest = max(*lanes, sum(lanes) / workers + shared * math.ceil(batches / workers))
        last_call = max(shared, max(lanes) / batches)
        bounds = [
            caller.wall + last_call,
            caller.wall / batches + busiest,
            (caller.cpu + self.scoring.cpu) / self.cores + one_call / (2 * workers),
        ]
        if strategy == "thread":
            bounds.append(caller.gil + self.scoring.gil + caller.wall / batches)
            bounds.append(caller.wall + max(self._held_up(caller, self.scoring), last_call))
        return max(bounds) + START[strategy] * workers

    def _held_up(self, caller: Work, other: Work) -> float:
        """How long `caller` waits for a thread that does `other`.

        Every torch operation gives up the GIL and may wait a whole switch interval to get it back,
        so a real model stands still while Python runs beside it. One that only waits asks seldom.
        """
        held = other.gil if other.gil > 0.5 * other.cpu else 0.0
        busy = caller.cpu > 0.25 * caller.wall
        return max(0.0, held - caller.idle) if busy else min(held, self._batches * SWITCH)

    def _prefetched(self) -> float:
        record, data, batches = self._ledger.record, self._data, self._batches
        if record.loader_workers or record.feeds:  # it is loading in the background already
            return self._loop
        rest = self._rest + self.scoring
        bounds = [
            rest.wall + self._held_up(rest, data) + data.wall / batches,
            data.wall + self._held_up(data, rest) + rest.wall / batches,
            (data.cpu + rest.cpu) / self.cores,
            data.gil + rest.gil,
        ]
        return min(max(bounds), self._loop) + batches * PER_BATCH["prefetch"]
