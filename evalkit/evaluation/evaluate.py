"""`evaluate`: an `AsyncEvaluator` and a timed loop around it."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from evalkit.base.checks import whole_number
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.progress import Progress
from evalkit.changes.settings import Settings, checked_settings, rebuilt
from evalkit.distributed.launcher import Devices, resolve_devices
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.sharding import serial_length
from evalkit.evaluation import histories
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.loop import Evaluation
from evalkit.evaluation.part import Part
from evalkit.evaluation.parts.drawing import Wanted, drawn
from evalkit.evaluation.parts.wrappers import IN_THE_WRAPPER
from evalkit.evaluation.result import Result
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies.strategy import checked_strategy

# Those of `evaluation_of` that other entry points pass on from their users.
RUN_OPTIONS = (
    "predict",
    "truth",
    "count",
    "settings",
    "strategy",
    "workers",
    "prefetch",
    "to_device",
)


def evaluate(
    model: Any,
    batches: Iterable[Any],
    metrics: Metrics | AsyncEvaluator,
    *,
    predict: Callable[[Any, Any], Any] | None = None,
    truth: Callable[[Any], Any] | None = None,
    count: Callable[[Any], int] | None = None,
    settings: Settings | None = None,
    subset: float | int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    intervals: bool = False,
    ids: Callable[[Any], Any] | None = None,
    groups: Callable[[Any], Any] | None = None,
    strategy: str = "serial",
    workers: int | None = None,
    prefetch: int = 0,
    to_device: bool = True,
    progress: bool | None = None,
    devices: Devices | None = None,
    distributed: bool = False,
    presharded: bool = False,
) -> Result:
    """Score `model` on `batches`, in eval mode and without gradients, and time every phase.

    `model` is any callable. Each module gets its own mode back, but a traced or exported model
    keeps the mode that it was captured in. After Ctrl-C in one process, the exception's `result`
    has the run so far: in a notebook, `sys.last_value.result`.

    Args:
        metrics: A dict by name, a function that builds one, or an `AsyncEvaluator` to reuse.
        predict: `(model, batch) -> output`. By default `model(batch[0])`.
        truth: `batch -> target`, given the batch before it is moved. By default `batch[1]`.
        count: `batch -> number of samples`, where the shapes do not tell.
        settings: Another batch size, order, precision and so on. `tune` finds good ones.
        subset: Score only this share (a float) or number (an int) of the samples, drawn at random.
            From a list, a generator or your own batch sampler, whole batches are drawn.
        time_limit: Score samples in a random order for this many seconds, and then finish the
            batches that are under way. A stream cannot have one.
        seed: For that draw, which does not depend on the strategy, the ranks or `shuffle`.
        intervals: Give each score a 95% interval. The scores stay as they are. See `Result`.
        ids: `batch -> an id for each sample`, as whole numbers or text. It turns on `result.cases`.
        groups: `batch -> each sample's patient or speaker`, by default its id. Intervals and
            `versus` treat a group as one draw. It turns on `intervals`.
        strategy, workers: As for `AsyncEvaluator`.
        prefetch: How many batches to load ahead, on a thread.
        to_device: Move each batch to the model's device.
        progress: Show a bar with the running scores. By default only if a person is watching.
        devices: Start a rank on each of these, as `launch` does, and share the batches out.
        distributed: Share the batches with the ranks of the process group that we are in, as
            `shard` does. Under DDP, every rank uses rank 0's buffers for the call. For a sharded
            model, `predict` must call the same sharded modules for every batch.
        presharded: `batches` already gives each rank its own.
    """
    if isinstance(metrics, AsyncEvaluator):
        pool = pool_of(metrics)
        another_strategy = strategy not in ("serial", pool.strategy.name)
        if another_strategy or workers is not None or devices is not None:
            raise InputError(
                "An AsyncEvaluator brings its own strategy and workers, and cannot go to other "
                "devices. Pass the metrics themselves, or leave out strategy, workers and devices."
            )
        if distributed and pool.ranks is None:
            raise InputError("For distributed=True, create AsyncEvaluator(..., distributed=True).")
        distributed = pool.ranks is not None
    elif devices is not None and distributed:
        raise InputError(
            "devices= starts new ranks, and distributed=True uses an existing process group. Pass "
            "only one of the two."
        )
    if presharded and devices is None and not distributed:
        raise InputError("presharded=True needs ranks. Pass devices= or distributed=True too.")
    evaluation = evaluation_of(
        model,
        batches,
        metrics,
        predict=predict,
        truth=truth,
        count=count,
        settings=settings,
        strategy=strategy,
        workers=workers,
        prefetch=prefetch,
        to_device=to_device,
        on_ranks=distributed or devices is not None,
    )
    evaluation = dataclasses.replace(evaluation, distributed=distributed, presharded=presharded)
    wanted = Wanted(subset, time_limit, seed, intervals, ids, groups)
    evaluation = as_wanted(evaluation, batches, wanted)
    if distributed and Mailbox.root().rank:
        progress = False
    with (
        histories.lent(metrics, IN_THE_WRAPPER if evaluation.part else ()) as history,
        Progress("evaluate", None, "batch", progress) as bar,
    ):
        evaluation = dataclasses.replace(evaluation, history=history)
        if bar.visible and not presharded:
            bar.expect(serial_length(evaluation.batches))
        report = bar.reach if bar.visible else None
        if devices is None:
            result = evaluation.run(report)
        else:
            result = evaluation.run_on_ranks(resolve_devices(devices), report)
    for note in result.notes:
        warnings.warn(note, EvalkitWarning, stacklevel=2)
    return result


def as_wanted(whole: Evaluation, given: Any, wanted: Wanted) -> Evaluation:
    """`given` is its batches as the user passed them."""
    if not wanted.watches_samples and not wanted.samples:
        return whole
    ranks = {"distributed": whole.distributed, "presharded": whole.presharded}
    draw = drawn(given, whole.batches, whole.settings, wanted, whole.steps.count, **ranks)
    part = Part(wanted, draw)
    metrics = part.metrics(whole.metrics)
    return dataclasses.replace(whole, batches=draw.batches, metrics=metrics, part=part)


def evaluation_of(
    model: Any,
    batches: Iterable[Any],
    metrics: Metrics | AsyncEvaluator,
    *,
    predict: Callable[[Any, Any], Any] | None = None,
    truth: Callable[[Any], Any] | None = None,
    count: Callable[[Any], int] | None = None,
    settings: Settings | None = None,
    strategy: str = "serial",
    workers: int | None = None,
    prefetch: int = 0,
    to_device: bool = True,
    on_ranks: bool = False,
) -> Evaluation:
    """Checks the arguments that do not concern ranks."""
    check_job(model, batches, predict)
    settings = checked_settings(settings)
    return Evaluation(
        model,
        rebuilt(batches, settings, on_ranks),
        metrics,
        Steps(predict, truth, count),
        checked_strategy(strategy, workers).name,
        workers,
        whole_number("prefetch", prefetch, 0),
        to_device,
        settings,
    )


def check_job(model: Any, batches: Any, predict: Any) -> None:
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputError(f"batches must be an iterable, such as a DataLoader, not {batches!r}.")
    if predict is None and not callable(model):
        raise InputError(f"The model, a {type(model).__name__}, cannot be called. Pass predict=.")
