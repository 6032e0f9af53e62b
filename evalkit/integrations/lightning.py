"""Background metrics for Lightning's validation and test loops, in one callback."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from evalkit.base.errors import InputError
from evalkit.base.scores import numbers
from evalkit.distributed.even import EvenShard
from evalkit.integrations.epochs import EpochTimer, as_arguments
from evalkit.pool.evaluator import AsyncEvaluator, check_strategy
from evalkit.pool.roster import Metrics, Roster
from evalkit.timing.phases import DATA, timed
from evalkit.timing.profile import Profile

if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:  # a Trainer only takes callbacks from its own package
    from pytorch_lightning import Callback

__all__ = ["AsyncMetrics"]


class AsyncMetrics(Callback):
    """Scores what `validation_step` and `test_step` return, and logs the results by name.

    A step returns the metrics' arguments, such as `(output, target)`, unless
    `arguments(outputs, batch)` picks them. Under DDP the loaders are shared out among the ranks
    without padding, unless they are `presharded`. Other `options`, such as `strategy` and
    `on_batch`, go to `AsyncEvaluator`.
    """

    def __init__(
        self,
        metrics: Metrics,
        *,
        arguments: Callable[[Any, Any], Any] | None = None,
        presharded: bool = False,
        **options: Any,
    ) -> None:
        check_strategy(options.get("strategy", "thread"), options.get("workers"))
        self.scores: dict[str, Any] = {}  # of the last run, also those that are not one number
        self._templates = Roster.of(metrics).templates
        self._arguments, self._presharded, self._options = arguments, presharded, options
        self._timer = EpochTimer()
        self._pools: dict[int, AsyncEvaluator] = {}
        self._used: dict[int, bool] = {}
        self._held = contextlib.ExitStack()

    @property
    def profiles(self) -> list[Profile]:
        """One for each validation or test run, but none for a sanity check."""
        return self._timer.profiles

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": {}, "_held": contextlib.ExitStack(), "_timer": EpochTimer()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.world_size > 1 and not self._presharded:
            for loop in (
                trainer.fit_loop.epoch_loop.val_loop,
                trainer.validate_loop,
                trainer.test_loop,
            ):
                source = loop._data_source  # the only place to come before Lightning's sampler
                if "dataloader" not in vars(source):
                    source.dataloader = functools.partial(_shared_out, source.dataloader)
                    self._held.callback(delattr, source, "dataloader")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._timer.end()
        self._pools = {}
        self._held.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._timer.end()
        self._pools = {}
        self._held.__exit__(type(exception), exception, exception.__traceback__)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._timer.begin()
        self._used = {}
        self._timer.switch(DATA)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._timer.switch(timed.predict)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._timer.switch(None)
        if dataloader_idx not in self._pools:
            pool = AsyncEvaluator(
                self._templates, distributed=trainer.world_size > 1, **self._options
            )
            self._pools[dataloader_idx] = self._held.enter_context(pool)
        if dataloader_idx not in self._used:
            self._used[dataloader_idx] = True
            self._pools[dataloader_idx].reset()
        loader = _loaders(trainer)[dataloader_idx]
        if not isinstance(loader, EvenShard) or loader.is_real(batch_idx):
            picked = self._arguments(outputs, batch) if self._arguments else outputs
            if picked is None:
                raise InputError(
                    "AsyncMetrics scores what the step returns: return (output, target)."
                )
            self._pools[dataloader_idx].update(*as_arguments(picked))
        self._timer.switch(DATA)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """The last hook that may log, and the one before checkpoints and schedulers look."""
        self._timer.switch(None)
        self.scores = {}
        for index in self._used:
            suffix = f"/dataloader_idx_{index}" * (len(_loaders(trainer)) > 1)
            scores = self._pools[index].compute()
            self.scores |= {name + suffix: value for name, value in scores.items()}
            for name, value in numbers(scores, "/"):
                # Every rank has the same value, which "max" keeps exactly.
                options = {"sync_dist": True, "reduce_fx": "max"} if trainer.world_size > 1 else {}
                pl_module.log(name + suffix, float(value), add_dataloader_idx=False, **options)
        self._timer.end()

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end


def _loaders(trainer: Any) -> list[Any]:
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if isinstance(loaders, Mapping):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def _shared_out(request: Callable[[], Any]) -> Any:
    loaders = request()
    if isinstance(loaders, Mapping):
        return {name: EvenShard(loader) for name, loader in loaders.items()}
    if isinstance(loaders, list | tuple):
        return [EvenShard(loader) for loader in loaders]
    return EvenShard(loaders)
