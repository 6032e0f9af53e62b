"""`attach`: its options, and the three methods of a Trainer that it wraps."""

import contextlib
import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from transformers import Trainer

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.patches import instead, set_to
from evalkit.changes.settings import Settings, checked_settings
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.parts.drawing import OPTIONS, Wanted
from evalkit.evaluation.result import Result, interval_ends
from evalkit.integrations import parts
from evalkit.integrations.epochs import EpochTimer
from evalkit.integrations.parts import Feeder
from evalkit.integrations.transformers.background import (
    PATCHED,
    InBackground,
    refuse_what_cannot_wait,
)
from evalkit.integrations.transformers.best_metric import (
    SameSamples,
    check_name,
    in_the_metrics_direction,
    marks_of,
)
from evalkit.integrations.transformers.foreground import Job, scored
from evalkit.integrations.transformers.steps import Scores
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies.strategy import checked_strategy
from evalkit.report.profile import Profile
from evalkit.validator.result import StepResult

_VALIDATORS = ("device", "max_pending", "when_full", "threads")


def attach(
    trainer: Trainer,
    metrics: Metrics | None = None,
    *,
    background: bool = False,
    settings: Settings | None = None,
    strategy: str = "auto",
    workers: int | None = None,
    prefetch: int = 0,
    predict: Callable[[Any, Any], Any] | None = None,
    truth: Callable[[Any], Any] | None = None,
    count: Callable[[Any], int] | None = None,
    **options: Any,
) -> "Attachment":
    """Profile each of the trainer's evaluations, and log its timings. Alone, it does no more.

    Scores are named "eval_name" or "eval_name/key". With `metrics`, `eval_loss` is what Trainer's
    own batches give in one process, whatever the settings or the number of processes. Attaching
    again replaces the first attachment, and `close` undoes it.

    Args:
        metrics: Each gets `(logits, labels)` for every batch, after any
            `preprocess_logits_for_metrics`, so that nothing is gathered. With
            `predict_with_generate`, it gets the generated tokens in place of the logits.
        background: Training does not wait for its evaluations. `options` are then
            `BackgroundValidator`'s `device`, `max_pending`, `when_full` and `threads`. Each
            evaluation set has a process and a copy of the model. Without `metrics`,
            `compute_metrics` runs there. `trainer.evaluate()` and `eval_on_start` stay in the
            foreground. A resumed run evaluates its checkpoint's step again.
        settings, strategy, workers, prefetch, predict, truth, count: As for `evaluate`, so that
            `**tuned.options` can be passed. If `predict` makes Trainer's own call, it gets that
            output. Any other call runs the model a second time for each batch.
        options: Also `evaluate`'s `subset`, `seed`, `intervals`, `ids` and `groups`. The subset is
            for the evaluations during `train`. Outside it, `evaluate` scores all of the data. A
            column of ids needs `remove_unused_columns=False`.
    """
    if not isinstance(trainer, Trainer):
        raise InputError(f"attach() needs a Trainer first, not a {type(trainer).__name__}.")
    wanted = Wanted.taken_from(options, is_frequent=True)
    for name in options:
        one_of("Each further option", name, (*_VALIDATORS, *OPTIONS))
        if not background:
            raise InputError(f"{name}= is for the background. Pass background=True too.")
    if background:
        refuse_what_cannot_wait(trainer)
    settings, steps = checked_settings(settings), Steps(predict, truth, count)
    strategy, prefetch = (
        checked_strategy(strategy, workers).name,
        whole_number("prefetch", prefetch, 0),
    )
    job = None
    has_options = prefetch or settings != Settings() or wanted != Wanted(is_frequent=True)
    if metrics is not None or background or has_options:
        if metrics is None:  # compute_metrics expects what Trainer itself would give it
            steps = Steps(None, None, count)
        job = Job(Scores(trainer, metrics), steps, settings, prefetch, strategy, workers, wanted)
        _check_compute_metrics(trainer, job)
    if (earlier := getattr(trainer, "_evalkit", None)) is not None:
        earlier.close()  # as when a cell is run again
    return Attachment(trainer, job, options if background else None)


def _check_compute_metrics(trainer: Any, job: Job) -> None:
    if job.scores.gathers and job.settings.sort_by is not None:
        raise InputError(
            "sort_by changes the order of the predictions, on which compute_metrics may rely. "
            "Pass metrics=, or sort eval_dataset yourself."
        )
    if trainer.compute_metrics is not None and not job.scores.gathers:
        warnings.warn(
            "The metrics take the place of compute_metrics, which only trainer.predict() will "
            "call from now on.",
            EvalkitWarning,
            stacklevel=3,
        )


class Attachment:
    """Its workers last from one evaluation to the next, until `close`."""

    def __init__(self, trainer: Any, job: Job | None, background: dict[str, Any] | None) -> None:
        self.scores: dict[str, Any] = {}  # the latest, also those that are not one number
        self.result: Result | None = None  # the same, with any intervals and cases
        self._trainer, self._job, self._background = trainer, job, background
        self._is_training = False
        self._timer = EpochTimer()
        self._to_log: dict[str, float] = {}
        self._pool: AsyncEvaluator | None = None
        self._held = contextlib.ExitStack()
        for name in PATCHED:
            self._held.enter_context(instead(trainer, name, getattr(self, f"_{name}")))
        if job is not None:
            self._held.enter_context(in_the_metrics_direction(trainer.args, job.scores))
        trainer._evalkit = self
        self._held.callback(delattr, trainer, "_evalkit")

    @property
    def profiles(self) -> list[Profile]:
        """One for each evaluation of each set."""
        return self._timer.profiles

    def close(self) -> None:
        """Detach from the trainer, and end the workers."""
        self._held.close()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, timings = self._trainer, self._timer.timings
        with contextlib.ExitStack() as undo:
            given = inspect.signature(Trainer.train).bind_partial(None, *args).arguments | kwargs
            if self._job is not None:
                check_name(trainer, self._job.scores)
            if given.get("resume_from_checkpoint"):
                trainer.add_callback(
                    guard := SameSamples(self._job.wanted if self._job else Wanted())
                )
                undo.callback(trainer.remove_callback, guard)
            undo.enter_context(set_to(self, "_is_training", True))
            if self._job is not None and self._background is not None:
                if given.get("trial") is not None:
                    raise InputError(
                        "A hyperparameter search needs each score at once. Leave out "
                        "background=True."
                    )
                refuse_what_cannot_wait(trainer)
                ignore_keys = given.get("ignore_keys_for_eval")
                callback = InBackground(
                    trainer, self._job, self._background, ignore_keys, timings, self._late_scores
                )
                undo.enter_context(callback.held)
                trainer.add_callback(callback)  # the last, so that it sees what the others ask for
                undo.callback(trainer.remove_callback, callback)
            timings.training_began()
            undo.callback(timings.training_ended)
            return train(*args, **kwargs)

    def _evaluation_loop(
        self,
        loop: Callable[..., Any],
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        def run(loader: Any) -> Any:
            return loop(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)

        trainer, job = self._trainer, self._job
        if description == "Prediction":
            return run(dataloader)
        if job is not None and not prediction_loss_only and trainer.compute_metrics is None:
            raise InputError(
                f"{type(trainer).__name__}.evaluate() reads all the predictions itself, so they "
                "must be gathered. Call attach(trainer) with no other option."
            )
        job, on_ranks = job and job.fitted_to(trainer, dataloader), trainer.args.world_size > 1
        with self._timer.running():
            if job is None:
                output = run(dataloader)
            else:
                wanted = job.wanted if self._is_training else job.wanted.of_all()
                pool, feeder = self._started(job), Feeder(wanted, on_ranks)
                output, final = scored(trainer, job, pool, feeder, run, dataloader, ignore_keys)
                self.scores = final.metrics
                output.metrics.update(job.scores.named(final.metrics, metric_key_prefix))
                output = output._replace(num_samples=final.samples or output.num_samples)
            self._to_log = self._timer.finish(on_ranks, f"{metric_key_prefix}_time/")
        if job is not None:
            output.metrics.update(
                self._kept(feeder.result(self.profiles[-1]), wanted, metric_key_prefix)
            )
        return output

    def _kept(self, result: Result, wanted: Wanted, prefix: str) -> dict[str, float]:
        """Gives what is logged beside its scores."""
        self.result = result = dataclasses.replace(result, metrics=self.scores)
        return {f"{prefix}_{k}": it for k, it in (interval_ends(result) | marks_of(wanted)).items()}

    def _started(self, job: Job) -> AsyncEvaluator:
        if self._pool is None:
            options: Any = {"strategy": job.strategy, "workers": job.workers}
            options["distributed"] = self._trainer.args.world_size > 1
            self._pool = self._held.enter_context(
                AsyncEvaluator(parts.scored(job.scores.metrics, job.wanted), **options)
            )
        return self._pool

    def _late_scores(self, result: StepResult, prefix: str) -> dict[str, Any]:
        assert self._job is not None
        self.scores, wall = self._job.scores.finished(result.metrics), result.profile.wall
        self.profiles.append(result.profile)
        self._to_log = self._timer.timings.of(result.profile, f"{prefix}_time/")
        speeds = {"runtime": wall, "samples_per_second": (result.samples or 0) / wall}
        speeds["steps_per_second"] = result.batches / wall
        named = {f"{prefix}_{name}": round(value, 4) for name, value in speeds.items()}
        named |= self._kept(StepResult.of(result, result.step, None), self._job.wanted, prefix)
        return self._job.scores.named(self.scores, prefix) | named

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kw: Any) -> None:
        """The timings join the scores' own entry, for the loggers alone.

        They stay out of what `evaluate` returns, and of the history, which fills the model card.
        """
        timings, self._to_log = self._to_log, {}
        with_timings = {**logs, **timings} if timings else logs
        log(with_timings, *args, **kw)
        logs.update({name: it for name, it in with_timings.items() if name not in timings})
        for entry, name in itertools.product(self._trainer.state.log_history[-1:], timings):
            entry.pop(name, None)
