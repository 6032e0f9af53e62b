"""Background metrics for Lightning's validation and test loops, in one callback."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from evalkit.base.errors import InputError
from evalkit.distributed.equal_steps import begin_epoch, for_framework, is_real
from evalkit.integrations.epochs import EpochTimer, as_arguments
from evalkit.integrations.score_names import ScoreNames
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.metric_set import Metrics, MetricSet, is_builder
from evalkit.pool.strategies.strategy import checked_strategy
from evalkit.report.profile import Profile
from evalkit.timing.phases import DATA, timed

if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
    from lightning.pytorch.utilities import CombinedLoader
else:  # a Trainer only takes callbacks from its own package
    from pytorch_lightning import Callback
    from pytorch_lightning.utilities import CombinedLoader

__all__ = ["AsyncMetrics"]


class AsyncMetrics(Callback):
    """Scores what `validation_step` and `test_step` return, and logs the results by name.

    A step returns the metrics' arguments, such as `(output, target)`, unless
    `arguments(outputs, batch)` picks them. A step that returns None skips its batch. Under DDP the
    loaders are shared out as `shard` does, with `presharded`. Other `options`, such as `strategy`
    and `on_batch`, go to `AsyncEvaluator`.
    """

    def __init__(
        self,
        metrics: Metrics,
        *,
        arguments: Callable[[Any, Any], Any] | None = None,
        presharded: bool = False,
        **options: Any,
    ) -> None:
        checked_strategy(options.get("strategy", "thread"), options.get("workers"))
        self.scores: dict[str, Any] = {}  # of the last run, also those that are not one number
        metrics = metrics() if is_builder(metrics) else metrics  # type: ignore[operator]
        self._templates = MetricSet.of(metrics).templates
        self._names = ScoreNames(metrics)
        self._arguments, self._presharded, self._options = arguments, presharded, options
        self._timer = EpochTimer()
        self._pools: list[AsyncEvaluator] = []  # one for each loader
        self._skipped = False
        self._held = contextlib.ExitStack()

    @property
    def profiles(self) -> list[Profile]:
        """One for each validation or test run, but none for a sanity check."""
        return self._timer.profiles

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": [], "_held": contextlib.ExitStack(), "_timer": EpochTimer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks some attributes."""
        self.__dict__.update({"_names": ScoreNames(state["_templates"]), **state, "_pools": []})

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        loops = (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
        limits = (trainer.limit_val_batches, trainer.limit_val_batches, trainer.limit_test_batches)
        for loop, limit in zip(loops, limits, strict=True):
            source = loop._data_source  # the only place to come before Lightning's sampler
            if "dataloader" not in vars(source):
                replace = functools.partial(
                    for_framework,
                    distributed=trainer.world_size > 1,
                    presharded=self._presharded,
                    sized=isinstance(limit, float) and limit < 1,  # a share needs a length
                )
                source.dataloader = functools.partial(
                    _replaced, source.dataloader, replace, trainer.world_size > 1
                )
                self._held.callback(delattr, source, "dataloader")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._timer.end()
        self._pools = []
        self._held.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._timer.end()
        self._pools = []
        self._held.__exit__(type(exception), exception, exception.__traceback__)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._timer.begin()
        for loader in trainer._evaluation_loop._combined_loader.flattened:
            begin_epoch(loader)
        for pool in self._pools:
            pool.reset()
        while len(self._pools) < len(_loaders(trainer)):  # every rank makes them in this order
            options = {"distributed": trainer.world_size > 1, **self._options}
            self._pools.append(self._held.enter_context(AsyncEvaluator(self._templates, **options)))
        self._skipped = False
        self._timer.switch(DATA)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        while self._pools:  # a metric may remember its best score through reset()
            self._pools.pop().close()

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
        pool = self._pools[dataloader_idx]
        if all(is_real(loader, batch_idx) for loader in _loaders(trainer)[dataloader_idx]):
            if (arguments := self._picked(outputs, batch)) is not None:
                pool.update(*arguments)
            else:
                self._skipped = True
                pool_of(pool).skip()
        self._timer.switch(DATA)

    def _picked(self, outputs: Any, batch: Any) -> tuple[Any, ...] | None:
        if outputs is not None:
            picked = self._arguments(outputs, batch) if self._arguments else outputs
            return None if picked is None else as_arguments(picked)
        with contextlib.suppress(TypeError, AttributeError):  # unless it needs only the batch
            arguments = as_arguments(self._arguments(None, batch) if self._arguments else None)
            return None if any(argument is None for argument in arguments) else arguments
        return None

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """The last hook that may log, and the one before checkpoints and schedulers look."""
        self._timer.switch(None)
        self.scores = {}
        # Every rank has the same value, which "max" keeps exactly.
        options = {"sync_dist": True, "reduce_fx": "max"} if trainer.world_size > 1 else {}
        count = len(_loaders(trainer))
        for index, pool in enumerate(self._pools[:count]):
            suffix = f"/dataloader_idx_{index}" * (count > 1)
            scores = pool_of(pool).compute(allow_empty=True).metrics
            self.scores |= {name + suffix: value for name, value in scores.items()}
            for name, value in self._names.numbers(scores).items():
                pl_module.log(name + suffix, float(value), add_dataloader_idx=False, **options)
        if self._skipped and not self.scores and not trainer.sanity_checking:
            raise InputError(
                "The step returned None for every batch. AsyncMetrics scores what the step "
                "returns: return (output, target)."
            )
        self._timer.end()

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end


def _loaders(trainer: Any) -> list[list[Any]]:
    """For each `dataloader_idx`, the loaders that its batches come from."""
    combined = trainer._evaluation_loop._combined_loader
    if combined._mode == "sequential":
        return [[loader] for loader in combined.flattened]
    return [combined.flattened]


def _replaced(request: Callable[[], Any], replace: Callable[[Any], Any], distributed: bool) -> Any:
    """What the user gave Lightning, in any nest of loaders, with each loader replaced."""
    given = request()
    is_combined = isinstance(given, CombinedLoader)
    combined = copy.copy(given) if is_combined else CombinedLoader(given, "sequential")
    if distributed and combined._mode not in ("sequential", "min_size"):
        return replace(_Combined(combined))  # a step there depends on each loader's whole length
    loaders = [replace(loader) for loader in combined.flattened]
    if all(new is old for new, old in zip(loaders, combined.flattened, strict=True)):
        return given
    combined.flattened = loaders
    return combined


class _Combined:
    """The batches of a `CombinedLoader`, as one stream."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)

    def __len__(self) -> int:
        return max(map(len, self._combined.flattened))
