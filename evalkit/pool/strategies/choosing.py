"""What `auto` measures of a serial loop, and which strategy that calls for."""

import sys
import threading
from time import perf_counter, process_time

from evalkit.base import clock
from evalkit.base.system import gil
from evalkit.base.system.frames import no_collection
from evalkit.base.system.machine import default_workers, local_ranks, usable_cores
from evalkit.base.text import seconds
from evalkit.diagnosis.overlap import SerialLoop, Work
from evalkit.pool.metric_set import MetricSet
from evalkit.workers.costs import costs_here

_WORTH_A_MOVE = 0.95  # of the serial time
_THREADS_ARE_SIMPLER = 1.05


class Meter:
    """The time inside the metrics, and between their calls."""

    def __init__(self) -> None:
        self.started, self.batches = False, 0
        self.scoring, self.caller = Work(), Work()
        self.last = 0.0  # seconds that the metrics took for the last batch
        self._looked = self._held = 0.0
        self._clocks: tuple[float, float] | None = None

    def lap(self) -> Work:
        before, self._clocks = self._clocks, (clock.now(), process_time())
        before = before or self._clocks
        return Work(self._clocks[0] - before[0], self._clocks[1] - before[1])

    def add(self, caller: Work, scoring: Work) -> None:
        self.batches, self.last = self.batches + 1, scoring.wall
        self.caller, self.scoring = self.caller + caller, self.scoring + scoring

    def watch_gil(self, target: int, done: threading.Event) -> None:
        """On a thread of its own, while `target` runs the metrics.

        Each look stands for all the time since the one before, as the GIL may have delayed it.
        """
        last = perf_counter()
        while True:
            with no_collection():
                frame = sys._current_frames().get(target)
            held = gil.is_held_by(target, frame, frame and frame.f_lasti)
            del frame
            if done.is_set() and self._looked:
                return
            took = (now := perf_counter()) - last
            self._looked, self._held = self._looked + took, self._held + took * held
            last = now
            if done.wait(0.001):
                return

    @property
    def gil(self) -> float:
        return self._held / self._looked if self._looked else 1.0


def ranked(
    meter: Meter, metrics: MetricSet, workers: int | None, nbytes: int, batches: int
) -> list[tuple[str, str]]:
    """The strategies that beat serial over that many batches, best first, and then serial.

    Each comes with the reason to choose it.
    """
    cores = max(1, usable_cores() // local_ranks())

    def whole(work: Work, gil_share: float) -> Work:
        busy = min(work.cpu / max(work.wall, 1e-9), cores)
        return Work.of(work.wall / meter.batches * batches, busy, gil_share)

    scoring, caller = whole(meter.scoring, meter.gil), whole(meter.caller, 0.1)
    # The metrics are timed together. One that cannot merge is taken to be all of the work.
    loop = SerialLoop(
        caller, {"": scoring}, Work(), [""] if metrics.in_order else [], batches, nbytes
    )
    costs, workers = costs_here(metrics.libraries), workers or default_workers(cores)
    serial = caller.wall + scoring.wall
    warm = {it: loop.in_background(it, workers, cores, costs) for it in ("thread", "process")}
    times = {"thread": warm["thread"], "process": warm["process"] + costs.first_start}
    holds_the_gil = scoring.gil > scoring.wall / 2
    # A loop that computes gives up the GIL for each torch call, and would have to wait to get it
    # back. With many small calls, that costs more than the overlap wins.
    if holds_the_gil and caller.cpu > caller.wall / 2:
        del times["thread"]
    seen = (
        f"the metrics take {seconds(scoring.wall / batches)} of each batch's "
        f"{seconds(serial / batches)}{', and hold the GIL' if holds_the_gil else ''}"
    )
    order = sorted(
        times, key=lambda it: times[it] * (_THREADS_ARE_SIMPLER if it != "thread" else 1)
    )
    better = [
        (name, f"{seen}, so it is forecast to be {serial / times[name]:.1f} times as fast")
        for name in order
        if times[name] < _WORTH_A_MOVE * serial
    ]
    why_not = "workers would not win enough"
    if warm["process"] < _WORTH_A_MOVE * serial:
        why_not = f"processes would take about {seconds(costs.first_start)} to start"
    return [*better, ("serial", f"{seen}, and {why_not}")]
