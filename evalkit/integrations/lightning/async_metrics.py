"""A callback that scores the validation and test loops in the background."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

from evalkit.base.checks import one_of
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.patches import instead
from evalkit.base.scores import not_a_score
from evalkit.base.versions import check_versions
from evalkit.distributed.equal_steps import begin_epoch, is_real
from evalkit.distributed.sharded_models import refuse_tensor_parallelism
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.evaluation.result import Result, interval_ends
from evalkit.integrations.epochs import as_arguments
from evalkit.integrations.lightning import private
from evalkit.integrations.lightning.loaders import allow_uneven_ranks, loaders_of, replace_loaders
from evalkit.integrations.lightning.profiling import ProfileValidation, evaluation_loops
from evalkit.integrations.lightning.takeover import Takeover
from evalkit.integrations.parts import Feeder, refuse_other_samples, scored
from evalkit.metrics.names import ScoreNames
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.metric_set import Metrics, MetricSet, is_builder
from evalkit.pool.strategies.strategy import checked_strategy
from evalkit.timing.phases import DATA, timed

_SAMPLES = "evalkit_samples"  # in a checkpoint: the part that its best score is of


class AsyncMetrics(ProfileValidation):
    """Scores what `validation_step` and `test_step` return, and logs the results by name.

    A step returns the metrics' arguments, such as `(output, target)`, unless
    `arguments(outputs, batch)` picks them. A step that returns None skips its batch. `prog_bar`
    shows all scores in the progress bar, or those that it names. Under DDP each sample is scored
    on one rank. `presharded` says that each has its own data. Other `options`, such as `strategy`
    and `on_batch`, go to `AsyncEvaluator`. `subset`, `seed`, `intervals`, `ids` and `groups` are as
    for `evaluate`. The subset is for `fit`: `validate` and `test` score all of the data.

    Without `metrics`, it runs the updates of the module's own torchmetrics in the background. The
    module computes and logs them as before.
    A metric gets its state back as soon as anything reads it, and then stays in the step for that
    run. So does one whose value for a batch is used or logged, or that holds a network. In this
    mode, the sync across ranks is torchmetrics' own, padding included.

    With several loaders, names end in "/dataloader_idx_N". `scores` has every score, also those
    that are not numbers. A part has intervals only with `intervals=True` or `groups`, and loggers
    then get "name_low" and "name_high". For a tensor-parallel model, use `evaluate`.
    """

    def __init__(
        self,
        metrics: Metrics | None = None,
        *,
        arguments: Callable[[Any, Any], Any] | None = None,
        presharded: bool = False,
        prog_bar: bool | str | Collection[str] = False,
        **options: Any,
    ) -> None:
        super().__init__()
        checked_strategy(options.get("strategy", "thread"), options.get("workers"))
        self._wanted = Wanted.taken_from(options, is_frequent=True)
        has_options = arguments or presharded or prog_bar or "distributed" in options
        if metrics is None and (has_options or self._wanted != Wanted(is_frequent=True)):
            raise InputError(
                "Without metrics, the module updates, syncs and logs its own, so arguments=, "
                "presharded=, distributed=, prog_bar=, subset=, intervals=, ids= and groups= do "
                "not apply. Leave them out, or pass the metrics."
            )
        self.results: list[Result] = []  # of the last run, one for each loader
        self.scores: dict[str, Any] = {}  # of the last run, also those that are not one number
        metrics = metrics() if is_builder(metrics) else metrics  # type: ignore[operator, misc]
        if metrics is None:
            check_versions("torchmetrics")
        else:
            MetricSet.of(metrics)
        self._templates: Any = {} if metrics is None else metrics  # the user's, which may change
        self._names = ScoreNames({} if metrics is None else metrics)
        self._arguments, self._presharded, self._options = arguments, presharded, options
        self._prog_bar = [prog_bar] if isinstance(prog_bar, str) else prog_bar
        for name in () if isinstance(self._prog_bar, bool) else self._prog_bar:
            self._names.check(name, "prog_bar")
        self._pools: list[AsyncEvaluator] = []  # one for each loader
        self._feeders: dict[Any, list[Feeder]] = {}  # the same, by Lightning's loop
        self._takeover: Takeover | None = None
        self._skipped = False
        self._mixed_results: list[tuple[dict[str, Any], set[str]]] = []

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return dict(state, _pools=[], _feeders={}, _takeover=None, _mixed_results=[])

    @property
    def result(self) -> Result | None:
        """The first of `results`."""
        return next(iter(self.results), None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._held.push(self._drop)
        if self._templates:
            draw = functools.partial(self._drawn, trainer)
            replace_loaders(trainer, self._presharded, draw, self._held)
            if trainer.world_size > 1:
                allow_uneven_ranks(trainer, pl_module, self._held)
            return

        def ending(on_run_end: Callable[[], Any]) -> Any:
            self._end_the_takeover(trainer)  # before any callback can look at a metric's state
            return on_run_end()

        for loop in evaluation_loops(trainer):
            self._held.enter_context(instead(loop, "on_run_end", ending))

    def _drawn(self, trainer: Any, loop: Any, combined: Any) -> list[Any]:
        is_fitting, loaders = loop is evaluation_loops(trainer)[0], combined.flattened
        wanted = self._wanted if is_fitting else self._wanted.of_all()
        if wanted.samples and private.mode_of(combined) != "sequential" and len(loaders) > 1:
            raise InputError("subset= cannot draw from loaders that are combined. Use one dataset.")
        limit = trainer.limit_val_batches
        if wanted.samples and limit and repr(limit) != "1.0" and not trainer.fast_dev_run:
            raise InputError(
                "limit_val_batches would keep only the first of subset='s samples, which are no "
                "random draw. Leave it out, and pass a smaller subset."
            )
        self._feeders[loop] = [Feeder(wanted, trainer.world_size > 1) for _ in loaders]
        pairs = zip(self._feeders[loop], loaders, strict=True)
        return [feeder.drawn(loader, self._presharded) for feeder, loader in pairs]

    def _feeders_now(self, trainer: Any) -> list[Feeder]:
        """A loop that has kept its loaders from an earlier call does not ask for them again."""
        feeders = self._feeders.setdefault(private.running_loop(trainer), [])
        while len(feeders) < len(loaders_of(trainer)):
            feeders.append(Feeder(self._wanted.of_all(), trainer.world_size > 1))
        return feeders[: len(loaders_of(trainer))]

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._wanted.samples:
            checkpoint[_SAMPLES] = self._wanted.samples

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and any(_monitors(trainer)):
            refuse_other_samples(
                checkpoint.get(_SAMPLES, ""), self._wanted, "load only the weights"
            )

    def _end_the_takeover(self, trainer: Any) -> None:
        takeover, self._takeover = self._takeover, None
        if takeover is not None and not takeover.end() and not trainer.sanity_checking:
            warnings.warn(
                "AsyncMetrics() found no metric to run in the background. It takes those of the "
                "module's torchmetrics that hold no network, and whose state and value for a batch "
                "are not used during the run. Call metric.update(...) in the step.",
                EvalkitWarning,
                stacklevel=1,
            )

    def _drop(self, kind: object, error: BaseException | None, traceback: object) -> None:
        takeover, self._takeover, self._pools = self._takeover, None, []
        if takeover is not None:
            takeover.end(error)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._templates:
            return
        if trainer.world_size > 1:
            refuse_tensor_parallelism(pl_module, "AsyncMetrics(metrics)")
        for loader in private.running_loaders(trainer).flattened:
            begin_epoch(loader)
        for pool in self._pools:
            pool.reset()
        while len(self._pools) < len(loaders_of(trainer)):  # every rank makes them in this order
            options = {"distributed": trainer.world_size > 1, **self._options}
            self._pools.append(
                self._held.enter_context(
                    AsyncEvaluator(scored(self._templates, self._wanted), **options)
                )
            )
        for feeder in self._feeders_now(trainer):
            feeder.begin()
        self._skipped = False
        self._timer.switch(DATA)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        while self._pools:  # a metric may remember its best score through reset()
            self._pools.pop().close()

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._templates:
            self._timer.switch(timed.predict)
        elif self._takeover is None:  # only now, as the module may reset its metrics first
            self._takeover = Takeover(pl_module, self._options)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._templates:
            return
        self._timer.switch(None)
        pool = self._pools[dataloader_idx]
        feeder = self._feeders[private.running_loop(trainer)][dataloader_idx]
        if all(is_real(loader, batch_idx) for loader in loaders_of(trainer)[dataloader_idx]):
            if (arguments := self._picked(outputs, batch)) is not None:
                feeder.update(pool_of(pool), batch, arguments)
            else:
                self._skipped = True
                feeder.skip(pool_of(pool))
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
        if self._templates:
            self._log_scores(trainer, pl_module)
            self._log_timings(trainer)
            if not trainer.sanity_checking:
                self.results = [it.result(self.profiles[-1]) for it in self._feeders_now(trainer)]

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning has given every loader's results all that was logged at the epoch's end."""
        for results, names_of_others in self._mixed_results:
            for name in names_of_others:
                results.pop(name, None)
        self._mixed_results = []
        if trainer.sanity_checking and self.scores:
            self._check_monitors(trainer)
        super().on_validation_end(trainer, pl_module)

    def _check_monitors(self, trainer: Any) -> None:
        """Only after the sanity check, since the module may log such a name itself."""
        logged = trainer.callback_metrics
        for name in _monitors(trainer):
            own = name.partition("/dataloader_idx_")[0]
            if name not in logged and self._names.is_own(own) and not self._names.is_unsure(own):
                raise InputError(not_a_score(f"monitor={name!r}", logged))

    def _log_scores(self, trainer: Any, pl_module: Any) -> None:
        self._timer.switch(None)
        self.scores, self._names = {}, ScoreNames(self._templates)
        # Every rank has the same value, which "max" keeps exactly.
        options = {"sync_dist": True, "reduce_fx": "max"} if trainer.world_size > 1 else {}
        count, logged = len(loaders_of(trainer)), list[set[str]]()
        for index, feeder in enumerate(self._feeders_now(trainer)):
            suffix = f"/dataloader_idx_{index}" if count > 1 else ""
            scores = feeder.scores(pool_of(self._pools[index])).metrics
            self.scores |= {name + suffix: value for name, value in scores.items()}
            numbers = self._names.numbers(scores)
            shown = [*numbers] if self._prog_bar is True else self._prog_bar or ()
            if self._wanted.needs_intervals:
                numbers |= interval_ends(feeder.result(None))
            logged.append({name + suffix for name in numbers})
            for name in shown if numbers else ():
                one_of("Each name in prog_bar", name, tuple(numbers))
            for name, value in numbers.items():
                options["prog_bar"] = name in shown
                private.log_as(pl_module, name + suffix, float(value), **options)
        if len(results := private.results_by_loader(trainer)) == len(logged):
            others = [set().union(*logged) - own for own in logged]
            self._mixed_results = list(zip(results, others, strict=True))
        if self._skipped and not self.scores and not trainer.sanity_checking:
            raise InputError(
                "The step returned None for every batch. AsyncMetrics scores what the step "
                "returns: return (output, target)."
            )

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end


def _monitors(trainer: Any) -> list[str]:
    """The scores of which Lightning's callbacks keep the best."""
    callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
    names = (getattr(it, "monitor", None) for it in callbacks)
    return [it for it in names if it and it not in ("step", "global_step", "epoch")]
