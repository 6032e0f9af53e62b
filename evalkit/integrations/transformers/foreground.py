"""Trainer's own evaluation loop, with each batch scored as it comes, and nothing gathered."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.patches import set_to
from evalkit.changes.eval_mode import restoring, set_eval_mode
from evalkit.changes.settings import Settings, applied, changes_in
from evalkit.data.prefetcher import prefetch
from evalkit.data.rebuilding import with_loader
from evalkit.distributed.equal_steps import begin_epoch, for_framework, is_real
from evalkit.distributed.sharded_models import refuse_tensor_parallelism
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.integrations.parts import Feeder
from evalkit.integrations.transformers.regrouping import (
    regrouped,
    regroups,
    shares_in_any_batch,
    without_regrouping,
)
from evalkit.integrations.transformers.steps import Scores, Step, loss_weight
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.peeking import Snapshot


@dataclass(frozen=True)
class Job:
    """The checked options of `attach`."""

    scores: Scores
    steps: Steps
    settings: Settings
    prefetch: int
    strategy: str
    workers: int | None
    wanted: Wanted
    has_own_shares: bool = False  # as `fitted_to` has found on a few samples

    def step(self, trainer: Any, ignore_keys: list[str] | None) -> Step:
        weight, loss_only = loss_weight(trainer), self.scores.loss_only
        options = loss_only, ignore_keys, weight, self.has_own_shares or weight is not None
        return Step(trainer, trainer.prediction_step, self.steps, *options)

    def fitted_to(self, trainer: Any, loader: Any) -> "Job":
        """It keeps Trainer's own batches where others would change `eval_loss`."""
        if not regroups(self.settings):
            return self
        model, args = trainer.model, trainer.args
        is_half = args.bf16 or args.fp16 or next(model.parameters()).element_size() < 4
        shares_of = functools.partial(self.step(trainer, None).shares, model)
        with restoring(model, args.device), set_to(args, "average_tokens_across_devices", False):
            set_eval_mode(model)
            if shares := shares_in_any_batch(loader, shares_of, 0.03 if is_half else 0.001):
                return dataclasses.replace(self, has_own_shares=shares.are_own)
        warnings.warn(
            "This loss depends on which samples share a batch, so the evaluation keeps Trainer's "
            "own batches, without the settings batch_size and sort_by.",
            EvalkitWarning,
            stacklevel=1,
        )
        return dataclasses.replace(self, settings=without_regrouping(self.settings))


def scored(
    trainer: Any,
    job: Job,
    evaluator: AsyncEvaluator,
    feeder: Feeder,
    loop: Callable[[Any], Any],
    loader: Any,
    ignore_keys: list[str] | None,
) -> tuple[Any, Snapshot]:
    """What Trainer's `loop` gives, which has no scores, and the scores."""
    pool, step, done = pool_of(evaluator), job.step(trainer, ignore_keys), 0
    with contextlib.ExitStack() as undo:

        def prediction_step(model: Any, batch: Any, *_: Any, **__: Any) -> tuple[None, None, None]:
            nonlocal done
            samples, predicted = step.count(batch), call(model, batch)
            if is_real(shared, done):
                feeder.update(pool, batch, (predicted, None), samples)
            done += 1
            return None, None, None

        pool.reset()
        undo.push(lambda kind, error, traceback: pool.give_up_epoch(error))
        if distributed := pool.ranks is not None:
            _refuse_shared_batches(trainer)
            # Or a filler's tokens would count in the other ranks' losses.
            undo.enter_context(set_to(trainer.args, "average_tokens_across_devices", False))
        if job.prefetch:  # accelerate's own loader keeps global state, which is not for a thread
            loader = with_loader(loader, lambda it: it, on_ranks=True)
        loader = feeder.drawn(regrouped(loader, job.settings))
        loader = shared = for_framework(loader, distributed, False)
        feeder.begin()
        begin_epoch(shared)
        if job.prefetch:
            loader = undo.enter_context(prefetch(shared, job.prefetch))
        changes = changes_in(job.settings)
        call = undo.enter_context(applied(changes, trainer.model, trainer.args.device, step))
        undo.enter_context(set_to(trainer.args, "include_for_metrics", []))
        undo.enter_context(set_to(trainer, "prediction_step", prediction_step))
        return loop(loader), feeder.scores(pool)


def _refuse_shared_batches(trainer: Any) -> None:
    refuse_tensor_parallelism(trainer.model, "attach() with metrics or settings")
    config = getattr(trainer.accelerator, "parallelism_config", None)
    if config is not None and config.non_data_parallel_size > 1:
        raise InputError(
            "attach() with metrics or settings does not support tensor, context or sequence "
            "parallelism. Call attach(trainer) with no other option."
        )
