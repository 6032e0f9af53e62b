"""Runs `evaluate` on the drawn samples with some changes, and keeps to the time allowed."""

import contextlib
import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from evalkit.changes.eval_mode import device_of
from evalkit.changes.settings import Settings, in_words
from evalkit.data.rebuilding import rebuilt
from evalkit.diagnosis.analysis import Analysis
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.loop import Evaluation
from evalkit.evaluation.result import Result
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies.serial import CPU
from evalkit.report.profile import record_of
from evalkit.timing.phases import LOADER_START, Wait
from evalkit.trials.outputs import Outputs
from evalkit.trials.tuning.samples import Plan, Samples, Timed

Changes = dict[str, Any]  # fields of `Settings`, and `prefetch` and `strategy`
SETTINGS = tuple(it.name for it in dataclasses.fields(Settings))
_COMPARED = 128  # samples whose outputs are kept


class OutOfTime(BaseException):
    """It is no `Exception`, so that handlers in the user's code let it pass."""


class TooSlow(BaseException):
    """Ends one trial."""


def settings_of(changes: Changes) -> Settings:
    return Settings(**{name: changes[name] for name in SETTINGS if name in changes})


class Run(NamedTuple):
    """Seconds. All but `fixed` grow with the number of samples."""

    fixed: float
    model: float
    data: float
    scoring: float
    other: float
    memory: int  # the peak in bytes, on the GPU if there is one

    @property
    def growing(self) -> float:
        return self.model + self.data + self.scoring + self.other

    @property
    def wall(self) -> float:
        return self.fixed + self.growing

    @classmethod
    def of(cls, result: Result, wall: float) -> "Run":
        run = Analysis(record := record_of(result.profile))
        ledger, starting = run.ledger, run.ledger.time_in(LOADER_START)
        loop = max(ledger.stages()["in"] - starting, 1e-9)
        model = min(run.model_seconds, loop)
        data = min(ledger.seconds["data"] - starting + ledger.time_in(Wait.empty), loop - model)
        scoring = min(ledger.seconds["accumulate"], loop - model - data)
        # A quick `compute` only sums up counts. A slow one goes through all of the samples.
        computing = ledger.seconds["compute"] * (ledger.seconds["compute"] > 0.05 * wall)
        other = loop - model - data - scoring + computing + ledger.time_in(Wait.drain)
        peak = record.memory.device_peak or record.memory.host_peak if record.memory else 0
        return cls(
            max(0.0, wall - model - data - scoring - other), model, data, scoring, other, peak
        )


@dataclass(eq=False)
class Trial:
    changes: Changes
    first: Run | None = None  # on the drawn samples, for the checks
    warm_up: Run | None = None  # on the samples that are timed, so usually the same run
    runs: list[Run] = field(default_factory=list)
    scores: Any = None
    outputs: Outputs | None = None
    score_change: float = math.nan
    note: str = ""
    may_keep: bool = False  # nothing that is known speaks against it

    @property
    def name(self) -> str:
        return in_words(self.changes) or "baseline"

    @property
    def measured(self) -> list[Run]:
        """The warm-up stands in until there is another run."""
        return self.runs or list(filter(None, [self.warm_up]))

    @property
    def last(self) -> Run:
        return self.measured[-1]

    @property
    def wall(self) -> float:
        """Of a usual run, or 0 before the first."""
        return statistics.median([run.wall for run in self.measured] or [0.0])

    @property
    def memory(self) -> float:
        return max((run.memory for run in self.measured), default=math.nan)


@dataclass(frozen=True)
class _Watched(Steps):
    watch: Callable[[Any, Any], None]

    def output(self, model: Any, inputs: Any) -> Any:
        output = super().output(model, inputs)
        self.watch(inputs, output)
        return output


class Runner:
    def __init__(self, model: Any, metrics: Metrics, steps: Steps, samples: Samples) -> None:
        self.model, self.samples = model, samples
        self._metrics, self._steps = metrics, steps
        self.deadline = math.inf
        self.on_batch: Callable[[], None] = lambda: None
        self.is_on_cpu = (device_of(model) or CPU).type == "cpu"

    def score(self, trial: Trial, plan: Plan | None = None, patience: float = math.inf) -> None:
        """The first run, which gives the scores and outputs. By default of the drawn samples."""
        samples, plan = self.samples, plan or self.samples.plan
        indices = [index for batch in plan for index in batch]
        outputs = Outputs(
            [str(it) for it in indices[:: len(indices) // -_COMPARED]]
        )  # from the end
        batches = iter(samples.as_batched(settings_of(trial.changes), plan))

        def keep(inputs: Any, output: Any) -> None:
            rows = [str(it) for it in next(batches, ())]
            outputs.add(rows, inputs, output if samples.can_rebatch else [output])

        result, trial.first = self.run(trial.changes, samples.loading(plan), keep, patience)
        trial.scores, trial.outputs = result.metrics, outputs
        if self.timed(trial).plan is plan:
            trial.warm_up = trial.first

    def timed(self, trial: Trial) -> Timed:
        changes, usual = trial.changes, getattr(self.samples.loader, "num_workers", 0)
        overlaps = changes.get("loader_workers", usual) or changes.keys() & {"prefetch", "strategy"}
        return self.samples.to_time(settings_of(changes), bool(overlaps))

    def warm_up(self, trial: Trial) -> None:
        """Only needed if it is timed on other samples than it was scored on."""
        if trial.warm_up is None:
            trial.warm_up = self.run(trial.changes, self.samples.loading(self.timed(trial).plan))[1]

    def time(self, trial: Trial) -> Run:
        if time.monotonic() + (trial.wall if trial.runs else 0.0) > self.deadline:
            raise OutOfTime
        trial.runs.append(self.run(trial.changes, self.samples.loading(self.timed(trial).plan))[1])
        return trial.runs[-1]

    def run(
        self,
        changes: Changes,
        batches: Any,
        keep: Callable[[Any, Any], None] | None = None,
        patience: float = math.inf,
    ) -> tuple[Result, Run]:
        began, settings = time.monotonic(), settings_of(changes)

        def watch(inputs: Any, output: Any) -> None:
            if keep is not None:
                keep(inputs, output)
            self.on_batch()
            if (now := time.monotonic()) > self.deadline:
                raise OutOfTime
            if now - began > patience:
                raise TooSlow

        evaluation = Evaluation(
            self.model,
            rebuilt(batches, settings, on_ranks=False),
            self._metrics,
            _Watched(self._steps.predict, self._steps.truth, self._steps.count, watch),
            strategy=changes.get("strategy", "serial"),
            workers=None,
            prefetch=changes.get("prefetch", 0),
            to_device=True,
            settings=settings,
        )
        # The baseline has already shown the user's own warnings.
        with warnings.catch_warnings(action="ignore") if changes else contextlib.nullcontext():
            result = evaluation.run(None)
        return result, Run.of(result, time.monotonic() - began)

    def whole(self, trial: Trial, run: Run | None = None) -> float:
        """The seconds that a pass over all samples would take, from one run or their mean.

        A median would leave out rare pauses, such as the garbage collector's, which a pass has.
        """
        if run is None:
            return statistics.mean([self.whole(trial, it) for it in trial.measured] or [math.nan])
        timed = self.timed(trial)
        return run.fixed + run.model * timed.tokens + (run.growing - run.model) * timed.samples


def free_memory() -> None:
    """After a trial that ran out of it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
