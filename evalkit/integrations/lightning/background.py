"""A Lightning callback that validates a copy of the module while training goes on."""

import contextlib
import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Container, Iterable
from typing import Any

import torch

from evalkit.base.checks import whole_number
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.distributed.sharded_models import refuse_sharded
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.evaluation.result import interval_ends
from evalkit.integrations.lightning import private, schedule
from evalkit.integrations.lightning.batch_hooks import with_batch_hooks
from evalkit.integrations.lightning.best_checkpoint import BestCheckpoint, teach_trainers_the_best
from evalkit.integrations.lightning.classes import Callback
from evalkit.integrations.lightning.stand_in import keeping_its_trainer, stand_in
from evalkit.integrations.lightning.validation_hooks import save_and_stop, validating
from evalkit.metrics.names import ScoreNames
from evalkit.pool.metric_set import Metrics, MetricSet, is_builder
from evalkit.validator.late_scores import LateScores
from evalkit.validator.result import StepResult
from evalkit.validator.snapshot import Task
from evalkit.validator.validator import task_of


class BackgroundValidation(Callback):
    """Validates when Lightning would, or `every_n_steps`, and logs scores at their weights' step.

    With `monitor`, the weights that earned its best value are saved in `dirpath`, for
    `load_from_checkpoint`. `mode` is "min" or "max", for a metric that does not declare it.
    `patience` stops training after that many validations without a better score, and a stock
    `EarlyStopping` works too. Other `options` go to `BackgroundValidator`. With a `subset`, the
    last weights are also scored on all of the data, and logged as "whole/name".

    - It takes the place of `validation_step`, and uses the Trainer's precision. DDP needs no
      option.
    - Hooks run in Lightning's order around the copy, so weights that a hook swaps in are the ones
      that are scored. The transfer and batch hooks run on the copy, and get None as outputs.
    - `self.log` does nothing in those hooks. End hooks that use what `validation_step` would have
      filled are left out.
    - The best weights are saved without the optimiser's state, and `ckpt_path="best"` loads them. A
      resumed run finds them through a hidden note in `dirpath`. Another `subset` or `seed` starts a
      new best, and keeps the old file.
    - A scheduler that monitors one of these scores needs `"strict": False`, and sees the latest.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        metrics: Metrics,
        *,
        monitor: str | None = None,
        mode: str | None = None,
        patience: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        every_n_steps: int | None = None,
        **options: Any,
    ) -> None:
        self.scores: dict[str, Any] = {}  # the latest, also those that are not one number
        self.result: StepResult | None = None  # the latest, without its weights
        self._metrics: Any = metrics() if is_builder(metrics) else metrics  # type: ignore[operator]
        self._own_names = list(MetricSet.of(self._metrics).templates)
        self._names = ScoreNames(self._metrics)
        self._best = BestCheckpoint(self._metrics, monitor, mode, patience)
        self._wanted = Wanted.taken_from(options, is_frequent=True)
        self._best.dirpath, self._best.samples = dirpath, self._wanted.samples
        self._every = (
            None if every_n_steps is None else whole_number("every_n_steps", every_n_steps)
        )
        self._loader, self._options = loader, options
        self._late: LateScores | None = None
        self._submitted = 0  # the last step
        self._stoppers: list[Any] = []
        self._held = contextlib.ExitStack()
        teach_trainers_the_best(BackgroundValidation)

    @property
    def best_model_path(self) -> str:
        return self._best.path

    @property
    def best_model_score(self) -> float | None:
        return self._best.score

    @property
    def state_key(self) -> str:
        return private.state_key(self, monitor=self._best.monitor, mode=self._best.mode)

    def state_dict(self) -> dict[str, Any]:
        return self._best.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best.load(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_late": None, "_stoppers": [], "_held": contextlib.ExitStack()}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        refuse_sharded(pl_module, "BackgroundValidation")
        self._check_monitors(trainer, ())
        if trainer.enable_validation:
            warnings.warn(
                "Lightning runs its own validation too, so training still waits for one. Pass "
                "limit_val_batches=0 to the Trainer.",
                EvalkitWarning,
                stacklevel=1,
            )
        teach_trainers_the_best(BackgroundValidation)  # a spawned rank has only a copy of this
        self._best.begin(trainer)
        self._submitted = trainer.global_step
        options = {"distributed": trainer.world_size > 1, **self._options}
        with keeping_its_trainer(pl_module):
            late = LateScores(functools.partial(self._task, trainer), options)
            self._late = self._held.enter_context(late)
            if (monitor := self._best.monitor) and not self._best.is_known:
                late.check_name(monitor, self._names.paths)
        self._held.enter_context(schedule.after_each_batch(trainer, self._after_batch))

    def _task(self, trainer: Any, /, **options: Any) -> Task:
        module = trainer.lightning_module
        hooked = with_batch_hooks(trainer, options)
        task = task_of(module, self._loader, self._metrics, wanted=self._wanted, **hooked)
        return task._replace(
            evaluation=dataclasses.replace(task.evaluation, sets_eval_mode=False),
            substitutes={id(trainer): stand_in(trainer, options.get("predict"))},
        )

    def _check_monitors(self, trainer: Any, logged: Container[str]) -> None:
        """Lightning's own callbacks take a score to be of the weights that they see."""

        def is_late(name: str | None) -> bool:
            own = any(f"{name}/".startswith(f"{it}/") for it in self._own_names)
            return own or name in logged

        for callback in trainer.checkpoint_callbacks:
            if is_late(name := getattr(callback, "monitor", None)):
                raise InputError(
                    f"{type(callback).__name__}(monitor={name!r}) would save the wrong weights, as "
                    "that score comes after training has moved on. Remove its monitor, and pass "
                    f"BackgroundValidation(..., monitor={name!r}, mode={callback.mode!r})."
                )
            in_its_name = re.findall(r"\{(.*?)[:}]", getattr(callback, "filename", None) or "")
            if name := next(filter(is_late, in_its_name), None):
                raise InputError(
                    f"{type(callback).__name__} would name each file by an earlier step's {name}, "
                    "as that score comes after training has moved on. Take it out of filename=."
                )
        for config in trainer.lr_scheduler_configs:
            if config.strict and is_late(config.monitor):
                raise InputError(
                    f"A scheduler needs {config.monitor!r}, which comes later. Add 'strict': False "
                    "to its configuration. It then steps on the latest score that has come."
                )
        for stopper in trainer.early_stopping_callbacks:
            if is_late(stopper.monitor) and stopper not in self._stoppers:
                if stopper.monitor not in logged:
                    self._names.check(stopper.monitor)
                # It is asked once for each score instead.
                self._held.enter_context(private.without_its_own_checks(stopper))
                self._stoppers.append(stopper)

    def _after_batch(self, trainer: Any, is_due: bool) -> None:
        if self._every is not None:
            is_due = trainer.global_step // self._every > self._submitted // self._every
        if is_due:
            self._submit(trainer)
        self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        cut_short = trainer.global_step > self._submitted  # as by max_steps
        if self._every is None and cut_short and schedule.is_due_at_the_epochs_end(trainer):
            self._submit(trainer)
        self._report(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._late is not None
        if self._wanted.samples:
            self._take(trainer, whole=True)
        self._late.close()
        self._report(trainer, may_stop=False)
        self._best.end(trainer)
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def _end(self, error: BaseException | None) -> None:
        self._late, self._stoppers = None, []
        self._held.__exit__(type(error) if error else None, error, None)

    def _submit(self, trainer: Any) -> None:
        self._submitted = trainer.global_step
        self._take(trainer, whole=False)
        save_and_stop(trainer, self._loader)

    def _take(self, trainer: Any, whole: bool) -> None:
        assert self._late is not None
        with self._late.timings.pausing(), validating(trainer, self._loader):
            with keeping_its_trainer(trainer.lightning_module):
                moment = self._late.take(trainer.global_step, trainer.current_epoch, whole)
            if moment is not None and not whole:
                moment.checkpoint = self._best.outline(trainer)

    def _report(self, trainer: Any, may_stop: bool = True) -> None:
        assert self._late is not None
        for result, moment in self._late.arrived():
            self.scores, self.result = result.metrics, StepResult.of(result, result.step, None)
            prefix = "whole/" if moment.is_extra else ""
            numbers = self._names.numbers(result.metrics) | interval_ends(result)
            scores = {prefix + name: float(it) for name, it in numbers.items()}
            self._check_monitors(trainer, scores)
            trainer.callback_metrics.update({name: torch.tensor(it) for name, it in scores.items()})
            timings = self._late.timings.of(result.profile, f"{prefix}validation_time/")
            for logger in trainer.loggers:
                logger.log_metrics({**scores, **timings, "epoch": moment.epoch}, step=result.step)
                logger.save()
            if moment.is_extra:
                continue
            if self._best.is_beaten_by(scores, result.step):
                self._best.save(trainer, result, moment.checkpoint)
            if self._best.monitor is not None:
                trainer.progress_bar_metrics[self._best.monitor] = scores[self._best.monitor]
            if may_stop:
                trainer.should_stop |= self._best.is_out_of_patience
                for stopper in self._stoppers:
                    private.check_for_stopping(stopper, trainer)
