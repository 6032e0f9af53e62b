"""What each strategy would take, worked out from one serial run."""

from collections import defaultdict

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.base.libraries import has_gpu_code
from evalkit.base.system.machine import default_workers
from evalkit.diagnosis.ledger import OUTSIDE_THE_LOOP, Entry, Ledger, is_metric
from evalkit.diagnosis.overlap import SerialLoop, Work, held_up
from evalkit.timing.phases import COPIES, HAND_OVER, Wait
from evalkit.timing.record import CALLER, Costs, Label, Record

# Guesses: seconds to queue a metric's kernels for a batch, and the bytes of a batch that they get
# through in a second.
_GPU_LAUNCHES, _GPU_RATE = 0.0004, 100e9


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
        self._costs = record.costs or Costs()
        # Without an estimate, a script's workers are taken to do its imports again.
        self.first_start = record.costs.first_start if record.costs else ledger.time("imports")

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
        return Work.of(entry.seconds, cores, gil)

    def forecast(self) -> dict[str, float]:
        wall = self._ledger.record.wall
        fixed = wall - self._loop
        return {
            "serial": wall,
            "thread": fixed + self._background("thread"),
            "process": fixed + self._background("process") + self.first_start,
            "prefetch": fixed + self._prefetched(),
            **({"gpu": fixed + gpu} if (gpu := self._on_the_gpu()) is not None else {}),
        }

    def _on_the_gpu(self) -> float | None:
        """The host then only queues work, so the loop takes as long as it or the device does."""
        ledger, record = self._ledger, self._ledger.record
        lanes = ledger.devices
        if (
            not lanes
            or not record.scoring
            or not all(map(has_gpu_code, record.scoring.kinds.values()))
        ):
            return None
        calls = self._batches * len(record.scoring.kinds)
        host = self._loop - self.scoring.wall - ledger.time_in(Wait.device, HAND_OVER)
        device = ledger.time("predict", lanes[0]) + calls * record.scoring.batch_bytes / _GPU_RATE
        return max(host + calls * _GPU_LAUNCHES, device)

    def in_order(self) -> list[str]:
        """The metrics that one worker must own. Those of an unknown loop are taken to be such."""
        scoring = self._ledger.record.scoring
        return [name for name in self.metrics if not scoring or name not in scoring.mergeable]

    def _background(self, strategy: str) -> float:
        record = self._ledger.record
        outputs = max((calls.output_bytes for calls in record.model_calls), default=0)
        nbytes = record.scoring.batch_bytes if record.scoring else outputs
        caller, owned = self._data + self._rest, self.in_order()
        loop = SerialLoop(caller, self.metrics, self._copies, owned, self._batches, nbytes)
        return loop.in_background(strategy, self.workers, self.cores, self._costs)

    def _prefetched(self) -> float:
        record, data, batches = self._ledger.record, self._data, self._batches
        if record.loader_workers or record.feeds:  # it is loading in the background already
            return self._loop
        rest = self._rest + self.scoring
        bounds = [
            rest.wall + held_up(rest, data, batches) + data.wall / batches,
            data.wall + held_up(data, rest, batches) + rest.wall / batches,
            (data.cpu + rest.cpu) / self.cores,
            data.gil + rest.gil,
        ]
        return min(max(bounds), self._loop) + batches * self._costs.prefetch
