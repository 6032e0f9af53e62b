"""`evaluate`: an `AsyncEvaluator` and a timed loop around it."""

from collections.abc import Callable, Iterable
from typing import Any

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.base.progress import Progress
from evalkit.distributed.launcher import Devices, resolve_devices
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.sharding import serial_length
from evalkit.experiments import history_check
from evalkit.experiments.batch_functions import Steps
from evalkit.experiments.loop import Evaluation
from evalkit.experiments.result import Result
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies.strategy import checked_strategy


def evaluate(
    model: Any,
    batches: Iterable[Any],
    metrics: Metrics | AsyncEvaluator,
    *,
    predict: Callable[[Any, Any], Any] | None = None,
    truth: Callable[[Any], Any] | None = None,
    count: Callable[[Any], int] | None = None,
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

    Args:
        metrics: A dict by name, a function that builds one, or an `AsyncEvaluator` to reuse.
        predict: `(model, batch) -> output`. By default `model(batch[0])`.
        truth: `batch -> target`, given the batch before it is moved. By default `batch[1]`.
        count: `batch -> number of samples`, where the shapes do not tell.
        strategy, workers: As for `AsyncEvaluator`.
        prefetch: How many batches to load ahead, on a thread.
        to_device: Move each batch to the model's device.
        progress: Show a bar with the running scores. By default only if a person is watching.
        devices: Start a rank on each of these, as `launch` does, and share the batches out.
        distributed: Share the batches with the ranks of the process group that we are in.
        presharded: `batches` already gives each rank its own.
    """
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputError(f"batches must be an iterable, such as a DataLoader, not {batches!r}.")
    if predict is None and not callable(model):
        raise InputError(f"The model, a {type(model).__name__}, cannot be called. Pass predict=.")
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
    evaluation = Evaluation(
        model,
        batches,
        metrics,
        Steps(predict, truth, count),
        checked_strategy(strategy, workers).name,
        workers,
        whole_number("prefetch", prefetch, 0),
        to_device,
        distributed,
        presharded,
    )
    if distributed and Mailbox.root().rank:
        progress = False
    with history_check.checked(metrics), Progress("evaluate", None, "batch", progress) as bar:
        if bar.visible and not presharded:  # `len` can be slow, or fail
            bar.expect(serial_length(batches))
        report = bar.reach if bar.visible else None
        if devices is None:
            return evaluation.run(report)
        return evaluation.run_on_ranks(resolve_devices(devices), report)
