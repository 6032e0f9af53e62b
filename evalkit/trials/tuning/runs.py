"""Runs `evaluate` with some changes, and works out what a whole pass would take."""

import contextlib
import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from evalkit.base import clock
from evalkit.base.random_state import fixed_seed
from evalkit.changes.change import Alters, Change, Options, changes_for, in_words
from evalkit.changes.eval_mode import device_of
from evalkit.changes.settings import settings_of
from evalkit.changes.state import SavedState
from evalkit.data.plans import Plan
from evalkit.diagnosis.analysis import Analysis
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.loop import Evaluation
from evalkit.metrics.composed import PerBatch
from evalkit.pool.metric_set import Metrics
from evalkit.report.profile import record_of
from evalkit.timing.phases import Wait
from evalkit.trials.tuning.samples import Samples

Watch = Callable[[Any, Any], None]  # (inputs, output)
_MATTERS = 0.02  # of a run
_GROWS = 1.25  # times, and so by more than noise


class OutOfTime(BaseException):
    """It is no `Exception`, so that handlers in the user's code let it pass."""


class Rejected(Exception):
    """The message is the trial's note."""

    def __init__(self, note: str, blamed: list[Change], fault: str = "") -> None:
        super().__init__(note)
        self.blamed = blamed  # in any other trial too
        self.fault = fault  # in the user's code, with its fix


class Run(NamedTuple):
    """Times are in seconds."""

    scores: Mapping[str, Any] = {}
    wall: float = 0.0
    first_call: float = 0.0  # of the model
    steady: float = 0.0  # what all batches but the first took
    shares: Mapping[str, float] = {}  # of the wall time, by phase
    compute: float = 0.0  # of the metrics, at the end
    memory: float = math.nan  # the peak in bytes, on the GPU if there is one


@dataclass(eq=False)
class Trial:
    options: Options
    times: list[float] = field(default_factory=list)  # for a whole pass, from each run
    last: Run = field(default_factory=Run)
    rate: float = math.inf  # seconds for a unit of work
    call_rate: float = math.inf  # the same for a first call of the model, when that is warm
    start_up: float = 0.0  # what its very first run took beyond a later one
    score_change: float = math.nan
    note: str = ""
    is_out: bool = False  # something speaks against it

    @property
    def changes(self) -> list[Change]:
        return changes_for(self.options)

    @property
    def name(self) -> str:
        return in_words(self.changes) or "baseline"

    @property
    def seconds(self) -> float:
        return statistics.median(self.times or [math.nan])

    @property
    def alters(self) -> set[Alters]:
        return {it.alters for it in self.changes}


@dataclass(frozen=True)
class _Watched(Steps):
    around: Callable[[Callable[[], Any], Any], Any]

    def output(self, model: Any, inputs: Any) -> Any:
        return self.around(lambda: Steps.output(self, model, inputs), inputs)


class Runner:
    def __init__(self, model: Any, metrics: Metrics, steps: Steps, samples: Samples) -> None:
        self.model, self.metrics, self.steps, self.samples = model, metrics, steps, samples
        self.device = device_of(model) or torch.device("cpu")
        self.deadline = math.inf
        self.on_batch: Callable[[], None] = lambda: None
        self._compute_rate = 0.0  # seconds for a sample
        self._first_read = 0.0  # seconds for a sample, where later reads are quicker
        self._first_update = 0.0  # what the metrics take once in each pass

    def batches_for(self, trial: Trial, seconds: float) -> Plan:
        """About as many as take that long. Workers each load one at a time, so they get a round."""
        samples, changes = self.samples, trial.changes
        plan = samples.outline(changes).plan
        workers = trial.options.get("loader_workers", getattr(samples.loader, "num_workers", 0))
        usual = plan[len(plan) // 2]
        each = max(trial.rate * samples.work(usual) + self._first_read * len(usual), 1e-6)
        fewest = 2 if samples.work(plan[-1]) > 2 * samples.work(plan[len(plan) // 4]) else 1
        count, step = max(fewest, int(seconds / each)), max(workers, 1)
        return samples.some_of(plan, step * math.ceil(count / step))

    def time(self, trial: Trial, plan: Plan) -> float:
        """A whole pass, from a run of a few of its batches.

        All that comes before the end of the first batch or after the last, such as starting
        workers, is paid once. The time in between grows with the work, and `compute` as far as
        it was seen to.
        """
        outline, work = self.samples.outline(trial.changes), self.samples.work
        trial.last = run = self.run_warm(trial, plan)
        trial.call_rate = run.first_call / work(plan[0])
        done = sum(map(work, plan[1:]))
        trial.rate = run.steady / done if done else trial.call_rate
        left = max(outline.work - done - work(plan[0]), 0.0)
        compute = self._compute_rate * (self.samples.total - sum(map(len, plan)))
        trial.times.append(run.wall + left * trial.rate + compute + outline.seconds)
        return trial.times[-1]

    def see_compute_grow(self, trial: Trial, plan: Plan) -> None:
        """A metric may keep its samples, and score them all at the end."""
        if len(plan) > 1 and trial.last.shares.get("compute", 0.0) > _MATTERS:
            few, more = (min(self.run(trial, it).compute for _ in "12") for it in (plan[:1], plan))
            if more > _GROWS * few:
                self._compute_rate = (more - few) / sum(map(len, plan[1:]))

    def see_reading_quicken(self, first: Run, again: Run, plan: Plan) -> None:
        """A dataset may keep what it has decoded, and the system keeps what it has read."""
        cold, warm = (it.shares.get("data", 0.0) * it.wall for it in (first, again))
        if cold > _GROWS * warm and cold - warm > _MATTERS * again.wall:
            self._first_read = cold / sum(map(len, plan))

    @property
    def first_read(self) -> float:
        """The seconds that `run_warm` adds to a whole pass."""
        return self._first_read * self.samples.total

    def run_warm(self, trial: Trial, plan: Plan | None) -> Run:
        """As in a second pass, whether or not an earlier trial has read these samples."""
        if self._first_read:
            with self._running(trial), fixed_seed():
                for _ in self._batches(trial, plan):
                    self._after_a_batch()
        return self.run(trial, plan)

    def run(
        self, trial: Trial, plan: Plan | None, watch: Watch | None = None, scored: bool = True
    ) -> Run:
        """Without a plan, it runs all of the data."""
        ends, first_call = list[float](), 0.0

        def around(call: Callable[[], Any], inputs: Any) -> Any:
            nonlocal first_call
            called, output = clock.now(), call()
            if self.device.type != "cpu" and len(ends) + 1 in (1, len(plan or ())):
                torch.accelerator.synchronize(self.device)
            ends.append(now := clock.now())
            first_call = first_call if len(ends) > 1 else now - called
            if watch is not None:
                watch(inputs, output)
            self._after_a_batch()
            return output

        steps = self.steps if scored else dataclasses.replace(self.steps, truth=_nothing)
        evaluation = Evaluation(
            self.model,
            self._batches(trial, plan),
            self.metrics if scored else {"none": PerBatch(_nothing)},
            _Watched(steps.predict, steps.truth, steps.count, around),
            strategy=trial.options.get("strategy", "serial"),
            workers=None,
            prefetch=trial.options.get("prefetch", 0),
            to_device=True,
            settings=settings_of(trial.changes),
            needs_scores=plan is None,
        )
        with self._running(trial, scored):
            began, result = clock.now(), evaluation.run(None)
            wall = clock.now() - began
        seen = Analysis(record := record_of(result.profile))
        steady = between = ends[-1] - ends[0] if ends else 0.0
        if scored and evaluation.strategy == "serial" and len(ends) > 1:
            self._first_update = seen.ledger.warm_up("accumulate", fewest=2)
            steady = max(between - self._first_update, 0.0)
        # Metrics that are slower than the model fall behind, and catch up at the end.
        scoring = between + seen.ledger.time_in(Wait.drain) - self._first_update
        behind = scoring * (1 - 1 / max(len(ends), 1))
        spent = seen.ledger.seconds | {"predict": seen.model_seconds}
        shares = {phase: it / (record.wall or 1.0) for phase, it in spent.items()}
        peak = record.memory.device_peak or record.memory.host_peak if record.memory else 0
        times = wall, first_call, max(steady, behind)
        return Run(result.metrics, *times, shares, spent.get("compute", 0.0), peak)

    def _batches(self, trial: Trial, plan: Plan | None) -> Any:
        samples = self.samples
        return (
            samples.whole(trial.changes) if plan is None else samples.loading(plan, trial.changes)
        )

    @contextlib.contextmanager
    def _running(self, trial: Trial, scored: bool = False) -> Iterator[None]:
        """Only a scored run of the baseline shows the user's own warnings."""
        with contextlib.ExitStack() as undo:
            if trial.changes or not scored:
                undo.enter_context(warnings.catch_warnings(action="ignore"))
            if trial.options.get("loader_workers") == 0:
                undo.enter_context(_left_as_it_is(self.samples.loader.dataset))
            yield

    def _after_a_batch(self) -> None:
        self.on_batch()
        if clock.now() > self.deadline:
            raise OutOfTime


@contextlib.contextmanager
def _left_as_it_is(dataset: Any) -> Iterator[None]:
    """So far only workers have read it. Later ones must not inherit a file that it opens here."""
    with SavedState(dataset) as state:
        yield
        if any(it.has_changed() for it in state.places):
            raise Rejected("The dataset changes as it is read, so it needs its workers.", [])


def _nothing(*_: Any) -> None:
    return None
