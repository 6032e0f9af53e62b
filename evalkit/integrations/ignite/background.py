"""Validates a copy of the model while an ignite trainer goes on."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from evalkit.base.errors import InputError
from evalkit.base.scores import numbers
from evalkit.base.system.files import StrPath, absolute, check_writable
from evalkit.integrations.best_so_far import BestSoFar, mode_for
from evalkit.integrations.ignite.best_file import BestFile
from evalkit.integrations.ignite.events import add_first, is_left_to_us, put_scores
from evalkit.integrations.timings import Timings
from evalkit.pool.metric_set import Metrics
from evalkit.validator.result import StepResult
from evalkit.validator.validator import BackgroundValidator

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
    `BackgroundValidator`.
    """
    if not isinstance(trainer, Engine):
        kind = type(trainer).__name__
        raise InputError(f"attach_background() needs an ignite Engine first, not a {kind}.")
    if path is not None and monitor is None:
        raise InputError("path= is for the best weights. Say by which score, with monitor=.")
    if path is not None:
        check_writable(path := absolute(path))
    best = BestSoFar(
        monitor, mode_for(monitor, mode, metrics), patience, path=os.fspath(path or "")
    )
    return Background(trainer, event, best, (model, loader, metrics), options)


class _Scored:
    """Stands in for the model in a `Checkpoint`."""

    result: StepResult | None = None

    def state_dict(self) -> dict[str, Any]:
        return (self.result.weights if self.result else None) or {}


class Background:
    def __init__(
        self, trainer: Engine, event: Any, best: BestSoFar, job: Any, options: dict[str, Any]
    ) -> None:
        self.evaluator = Engine(lambda engine, batch: None)  # it never runs, and only has handlers
        self.weights = _Scored()
        self._trainer, self._best, self._job, self._options = trainer, best, job, options
        self._file, self._is_new = BestFile(best), True
        self._validator: BackgroundValidator | None = None
        self._epochs: dict[int, int] = {}  # of the iterations that are pending
        self._timings = Timings()
        self._held = contextlib.ExitStack()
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
        self._is_new = True
        self._started()

    def _began_an_epoch(self) -> None:
        """By the first, a handler may have loaded the run that it resumes."""
        if self._is_new:
            self._is_new = False
            self._file.begin(resumes=bool(self._trainer.state.iteration))

    def _started(self) -> BackgroundValidator:
        if self._validator is None:
            self._refuse_checkpoints_of_the_model()
            self._timings.training_began()
            validator = BackgroundValidator(*self._job, **self._options)
            self._validator = self._held.enter_context(validator)
        return self._validator

    def _refuse_checkpoints_of_the_model(self) -> None:
        handlers = (it for own in self.evaluator._event_handlers.values() for it in own)
        for handler, arguments, _ in handlers:
            if isinstance(checkpoint := getattr(handler, "__wrapped__", handler), Checkpoint):
                saved = [checkpoint.to_save, *(it for it in arguments if isinstance(it, dict))]
                if any(isinstance(it, _LIVE) for own in saved for it in own.values()):
                    raise InputError(
                        "This Checkpoint would save the wrong weights or optimiser, as a score "
                        "comes after training has moved on. Give it {'model': background.weights}, "
                        "or pass monitor= and path= to attach_background()."
                    )

    def _submit(self) -> None:
        state, running = self._trainer.state, self._validator is not None
        validator = self._started()
        with self._timings.pausing():
            if state.iteration not in self._epochs and validator.submit(state.iteration):
                self._epochs[state.iteration] = state.epoch
        self._report() if running else self._ended()  # the event may come after the end

    def _report(self) -> None:
        for result in self._validator.finished() if self._validator else ():
            self._run_handlers(result, self._epochs.pop(result.step))
            scores = dict(numbers(self.evaluator.state.metrics, "/"))
            if self._best.is_beaten_by(scores, result.step) and self._best.path and result.weights:
                self._file.save(result.weights)
            if self._best.is_out_of_patience:
                self._trainer.terminate()

    def _run_handlers(self, result: StepResult, epoch: int) -> None:
        """The trainer's counters go back meanwhile, as loggers read their step from those."""
        ours, theirs = self.evaluator.state, self._trainer.state
        now = theirs.iteration, theirs.epoch
        ours.metrics, self.weights.result = {}, result
        put_scores(self.evaluator, result.metrics)
        ours.validation_time = self._timings.of(result.profile)  # type: ignore[attr-defined]
        try:
            ours.iteration, ours.epoch = theirs.iteration, theirs.epoch = result.step, epoch
            self.evaluator.fire_event(Events.EPOCH_COMPLETED)
            self.evaluator.fire_event(Events.COMPLETED)
        finally:
            (theirs.iteration, theirs.epoch), self.weights.result = now, None

    def _ended(self) -> None:
        if self._validator is not None:
            with self._timings.pausing():
                self._held.close()
            self._report()
            self._validator = None

    def _failed(self, engine: Engine, error: BaseException) -> None:
        self._validator, self._epochs = None, {}
        self._held.__exit__(type(error), error, error.__traceback__)
        if is_left_to_us(engine, self._failed):
            raise error
