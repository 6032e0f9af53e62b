"""A callback that profiles each validation and test run, and logs its timings."""

import contextlib
from collections.abc import Callable
from typing import Any

from evalkit.base.patches import instead
from evalkit.integrations.epochs import EpochTimer
from evalkit.integrations.lightning import private
from evalkit.integrations.lightning.classes import Callback
from evalkit.report.profile import Profile


class ProfileValidation(Callback):
    """Profiles the module as it is. Loggers get `validation_time/total` and the like.

    Metrics and `self.log` count as `accumulate` and `compute`. Under DDP, rank 0's profile has a
    lane for each rank, so every rank needs the callback.
    """

    def __init__(self) -> None:
        self._timer = EpochTimer()
        self._held = contextlib.ExitStack()

    @property
    def profiles(self) -> list[Profile]:
        """One for each validation or test run, but none for a sanity check."""
        return self._timer.profiles

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": contextlib.ExitStack(), "_timer": EpochTimer()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        def profiled(run: Callable[[], Any]) -> Any:
            if trainer.sanity_checking:
                return run()
            with self._timer.running():  # here, as the loader's workers start before any hook
                return run()

        for loop in evaluation_loops(trainer):
            self._held.enter_context(instead(loop, "run", profiled))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._timer.timings.training_ended()
        self._held.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._timer.timings.training_ended()
        self._held.__exit__(type(exception), exception, exception.__traceback__)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._timer.timings.training_began()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning has computed what the module logged, and has not yet saved a checkpoint."""
        self._log_timings(trainer)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_timings(trainer)

    def _log_timings(self, trainer: Any) -> None:
        prefix = "test_time/" if trainer.testing else "validation_time/"
        if timings := self._timer.finish(trainer.world_size > 1, prefix):
            step = private.logging_step(trainer)
            for logger in trainer.loggers:
                logger.log_metrics({**timings, "epoch": trainer.current_epoch}, step=step)


def evaluation_loops(trainer: Any) -> tuple[Any, Any, Any]:
    """Those of `fit`, `validate` and `test`."""
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
