"""A Lightning callback that validates a copy of the module while training goes on."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Container, Iterable
from typing import Any

import torch

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.experiments.validator.result import StepResult
from evalkit.experiments.validator.validator import BackgroundValidator
from evalkit.integrations.best_so_far import BestSoFar
from evalkit.integrations.lightning import skipped_validation
from evalkit.integrations.lightning.batch_hooks import with_batch_hooks
from evalkit.integrations.lightning.classes import Callback
from evalkit.integrations.score_names import ScoreNames
from evalkit.integrations.timings import Timings
from evalkit.pool.metric_set import Metrics, MetricSet, is_builder


class BackgroundValidation(Callback):
    """Validates after each epoch, or `every_n_steps`, and logs the scores at their weights' step.

    With `monitor`, the weights that earned its best value are saved in `dirpath`, for
    `load_from_checkpoint`. `patience` stops training after that many validations without a better
    one, and a stock `EarlyStopping` works too. Other `options` go to `BackgroundValidator`.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        metrics: Metrics,
        *,
        monitor: str | None = None,
        mode: str = "min",
        patience: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        every_n_steps: int | None = None,
        **options: Any,
    ) -> None:
        self.scores: dict[str, Any] = {}  # the latest, also those that are not one number
        metrics = metrics() if is_builder(metrics) else metrics  # type: ignore[operator]
        self._templates, self._names = MetricSet.of(metrics).templates, ScoreNames(metrics)
        self._best = BestSoFar(monitor, mode, patience)
        self._every = (
            None if every_n_steps is None else whole_number("every_n_steps", every_n_steps)
        )
        self._loader, self._options, self._dirpath, self._folder = loader, options, dirpath, ""
        self._validator: BackgroundValidator | None = None
        self._submitted = 0  # the last step
        self._epochs: dict[int, int] = {}  # of the steps that are pending
        self._stoppers: list[Any] = []
        self._timings = Timings()
        self._held = contextlib.ExitStack()

    @property
    def best_model_path(self) -> str:
        return self._best.path

    @property
    def best_model_score(self) -> float | None:
        return self._best.score

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self._best.monitor, mode=self._best.mode)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self._best, key) for key in ("score", "step", "path", "since")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = dataclasses.replace(self._best, **state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_validator": None, "_stoppers": [], "_held": contextlib.ExitStack()}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_monitors(trainer, ())
        skipped_validation.warn_of_differences(trainer, pl_module)
        self._timings.training_began()
        root = trainer.log_dir or trainer.default_root_dir
        self._folder = os.fspath(self._dirpath or os.path.join(root, "checkpoints"))
        self._submitted, self._epochs = trainer.global_step, {}
        options = {"distributed": trainer.world_size > 1, **self._options}
        options = with_batch_hooks(trainer, pl_module, options)
        self._validator = self._held.enter_context(
            BackgroundValidator(pl_module, self._loader, self._templates, **options)
        )

    def _check_monitors(self, trainer: Any, logged: Container[str]) -> None:
        """Lightning's own callbacks take a score to be of the weights that they see."""

        def is_late(name: str | None) -> bool:
            own = any(f"{name}/".startswith(f"{it}/") for it in self._templates)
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
                stopper._should_skip_check = _always  # it is asked once for each score instead
                self._held.callback(delattr, stopper, "_should_skip_check")
                self._stoppers.append(stopper)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._every and trainer.global_step // self._every > self._submitted // self._every:
            self._submit(trainer)
        self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        due = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        if self._every is None and due and trainer.global_step > self._submitted:
            self._submit(trainer)
        self._report(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._validator is not None
        with self._timings.pausing():
            self._validator.close()
        self._report(trainer, may_stop=False)
        self._end(None)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        skipped_validation.warn_if_not_the_best(trainer, self._best.path)

    on_predict_start = on_test_start

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def _end(self, error: BaseException | None) -> None:
        self._validator, self._stoppers = None, []
        self._held.__exit__(type(error) if error else None, error, None)

    def _submit(self, trainer: Any) -> None:
        assert self._validator is not None
        self._submitted = step = trainer.global_step
        # With the weights and the precision that Lightning's own validation would have.
        averaged = skipped_validation.averaged_weights(trainer, trainer.lightning_module)
        with self._timings.pausing(), averaged, trainer.precision_plugin.forward_context():
            if self._validator.submit(step):
                self._epochs[step] = trainer.current_epoch

    def _report(self, trainer: Any, may_stop: bool = True) -> None:
        assert self._validator is not None
        for result in self._validator.finished():
            self.scores, epoch = result.metrics, self._epochs.pop(result.step)
            scores = {name: float(it) for name, it in self._names.numbers(result.metrics).items()}
            self._check_monitors(trainer, scores)
            trainer.callback_metrics.update({name: torch.tensor(it) for name, it in scores.items()})
            timings = self._timings.of(result.profile, "validation_time/")
            for logger in trainer.loggers:
                logger.log_metrics({**scores, **timings, "epoch": epoch}, step=result.step)
                logger.save()
            if self._best.is_beaten_by(scores, result.step):
                self._save(trainer, result, epoch)
            if self._best.monitor is not None:
                trainer.progress_bar_metrics[self._best.monitor] = scores[self._best.monitor]
            if may_stop:
                trainer.should_stop |= self._best.is_out_of_patience
                for stopper in self._stoppers:
                    stopper._run_early_stopping_check(trainer)

    def _save(self, trainer: Any, result: StepResult, epoch: int) -> None:
        """The optimiser has moved on, so its state is left out."""
        before, self._best.path = (
            self._best.path,
            os.path.join(self._folder, f"best-step={result.step}.ckpt"),
        )
        if result.weights is None or not trainer.is_global_zero:
            return
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
        state_dict = checkpoint["state_dict"]  # `on_save_checkpoint` may have dropped some keys
        state_dict.update({key: it for key, it in result.weights.items() if key in state_dict})
        checkpoint |= {"epoch": epoch, "global_step": result.step}
        trainer.strategy.save_checkpoint(checkpoint, self._best.path)
        if os.path.dirname(before) == self._folder and before != self._best.path:
            trainer.strategy.remove_checkpoint(before)


def _always(trainer: Any) -> bool:
    return True
