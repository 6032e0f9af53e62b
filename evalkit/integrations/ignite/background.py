"""Validates a copy of the model while an ignite trainer goes on."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events

from evalkit.base.errors import InputError
from evalkit.base.scores import numbers
from evalkit.base.system.files import StrPath, absolute, check_writable
from evalkit.distributed.sharded_models import refuse_sharded
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.evaluation.result import interval_ends
from evalkit.integrations.ignite.events import add_first, checkpointed_by, is_left_to_us, put_scores
from evalkit.pool.metric_set import Metrics
from evalkit.validator.best import BestFile
from evalkit.validator.late_scores import LateScores, rewound
from evalkit.validator.result import StepResult
from evalkit.validator.validator import task_of

_LIVE = (torch.nn.Module, torch.optim.Optimizer)  # which have moved on when a score comes


def attach_background(
    trainer: Engine,
    model: torch.nn.Module,
    loader: Iterable[Any],
    metrics: Metrics,
    *,
    event: Any = Events.EPOCH_COMPLETED,
    monitor: str | None = None,
    mode: str | None = None,
    patience: int | None = None,
    path: StrPath | None = None,
    **options: Any,
) -> "Background":
    """Validate at each `event` of the trainer, without making it wait.

    For each result, the handlers on the returned object's `evaluator` run, as they would on an
    engine that had just validated. With `monitor`, the weights that earned its best value are saved
    at `path`, and `patience` ends training after that many validations without a better one. `mode`
    is "min" or "max", for a metric that does not declare it. Other `options` go to
    `BackgroundValidator`. With a `subset`, the last weights are also scored on all of the data. No
    handler runs for that: it is in `result`, and in the trainer's `state.metrics` as "whole/name".

    While those handlers run, the counters of both engines are those of the weights. Give a
    `Checkpoint` `{"model": background.weights}`. In place of `prepare_batch`, pass `predict` and
    `truth`. Under DDP, pass `distributed=True`.

    The best score is kept in a .json file beside `path`, so a resumed run goes on from it, and
    `patience` counts anew. Another `subset` or `seed` starts a new best. Before a run first saves,
    it moves what is at `path` aside, as to best-v1.pt.
    """
    if not isinstance(trainer, Engine):
        kind = type(trainer).__name__
        raise InputError(f"attach_background() needs an ignite Engine first, not a {kind}.")
    if path is not None and monitor is None:
        raise InputError("path= is for the best weights. Say by which score, with monitor=.")
    best, wanted = (
        BestFile(metrics, monitor, mode, patience, bare_keys=True),
        Wanted.taken_from(options, True),
    )
    best.samples = wanted.samples
    if path is not None:
        best.path = str(absolute(path))
        check_writable(best.path)

    def start() -> LateScores:
        refuse_sharded(model, "BackgroundValidator")
        return LateScores(
            functools.partial(task_of, model, loader, metrics, wanted=wanted), options
        )

    return Background(trainer, event, best, start)


def _logged(scores: dict[str, Any]) -> dict[str, Any]:
    """By all the names that `monitor` may use."""
    put_scores(engine := Engine(lambda engine, batch: None), scores)
    return dict(numbers(engine.state.metrics)) | dict(numbers(scores))


class _Scored:
    """Stands in for the model in a `Checkpoint`."""

    result: StepResult | None = None

    def state_dict(self) -> dict[str, Any]:
        return (self.result.weights if self.result else None) or {}


class Background:
    def __init__(
        self, trainer: Engine, event: Any, best: BestFile, start: Callable[[], LateScores]
    ) -> None:
        self.evaluator = Engine(lambda engine, batch: None)  # it never runs, and only has handlers
        self.weights = _Scored()
        self.result: StepResult | None = None  # the latest, without its weights
        self._trainer, self._best, self._start, self._is_new = trainer, best, start, True
        self._late: LateScores | None = None
        self._whole_at: int | None = None  # a run can end by several events
        trainer.add_event_handler(Events.STARTED, self._began)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._began_an_epoch)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._report)
        trainer.add_event_handler(event, self._submit)
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._failed)
        for ending in (Events.COMPLETED, Events.TERMINATE):
            add_first(trainer, ending, self._ended)

    @property
    def best_score(self) -> float | None:
        return self._best.score

    def _began(self) -> None:
        self._is_new, self._whole_at, late = True, None, self._started()
        if (monitor := self._best.monitor) and not self._best.is_known:
            late.check_name(monitor, _logged)

    def _began_an_epoch(self) -> None:
        """By the first, a handler may have loaded the run that it resumes."""
        if self._is_new:
            self._is_new = False
            self._best.begin(resumes=bool(self._trainer.state.iteration))

    def _started(self) -> LateScores:
        if self._late is None:
            if any(isinstance(it, _LIVE) for it in checkpointed_by(self.evaluator)):
                raise InputError(
                    "This Checkpoint would save the wrong weights or optimiser, as a score comes "
                    "after training has moved on. Give it {'model': background.weights}, or pass "
                    "monitor= and path= to attach_background()."
                )
            self._late = self._start()
        return self._late

    def _submit(self) -> None:
        state, running, late = self._trainer.state, self._late is not None, self._started()
        if all(it.step != state.iteration for it in late.pending):
            late.take(state.iteration, state.epoch)
        self._report() if running else self._ended()  # the event may come after the end

    def _report(self) -> None:
        if (late := self._late) is None:
            return
        for result, moment in late.arrived():
            self.result = StepResult.of(result, result.step, None)
            if moment.is_extra:
                found = result.scores | interval_ends(result)
                self._trainer.state.metrics.update({f"whole/{k}": it for k, it in found.items()})
                continue
            self._run_handlers(result, moment.epoch, late.timings.of(result.profile))
            scores = _logged(result.metrics) | dict(numbers(self.evaluator.state.metrics))
            if self._best.is_beaten_by(scores, result.step) and self._best.path and result.weights:
                self._best.save(result.weights)
            if self._best.is_out_of_patience:
                self._trainer.terminate()

    def _run_handlers(self, result: StepResult, epoch: float, timings: dict[str, float]) -> None:
        then = {"iteration": result.step, "epoch": epoch}
        vars(self.evaluator.state).update(then, metrics={}, validation_time=timings)
        put_scores(self.evaluator, result.metrics | interval_ends(result))
        with rewound(self._trainer.state, **then), rewound(self.weights, result=result):
            self.evaluator.fire_event(Events.EPOCH_COMPLETED)
            self.evaluator.fire_event(Events.COMPLETED)

    def _ended(self) -> None:
        if self._late is not None:
            state = self._trainer.state
            if self._best.samples and self._whole_at != state.iteration:
                self._whole_at = state.iteration
                self._late.take(state.iteration, state.epoch, whole=True)
            self._late.close()
            self._report()
            self._late = None

    def _failed(self, engine: Engine, error: BaseException) -> None:
        late, self._late = self._late, None
        if late is not None:
            late.__exit__(type(error), error, error.__traceback__)
        if is_left_to_us(engine, self._failed):
            raise error
