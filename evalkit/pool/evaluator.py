"""`AsyncEvaluator`: metrics under any strategy, behind one `update` and one `compute`."""

import weakref
from collections.abc import Callable
from typing import Any, Self

from evalkit.base.checks import duration
from evalkit.base.errors import InputError
from evalkit.pool.core import Pool
from evalkit.pool.metric_set import Metrics
from evalkit.pool.peeking import Snapshot


class AsyncEvaluator:
    """Scores batches in the background, with the result that a serial loop would give.

    It copies your metrics, and all that they can reach, at each epoch's first batch and around each
    `compute`. So a threshold or a loss's weights may change between epochs. Pass a value that
    changes with each batch to `update`, since workers would not see it in a closure or a global.
    What `reset` does not clear, such as a best score, is kept until you set it on your own object.

    After a metric or a worker fails, every call raises `BackgroundError` until `reset`.

    Args:
        metrics: A dict by name, whose metrics are left untouched, or a function that builds one.
            That runs once, and "serial" uses its metrics without a copy.
        strategy: Where `update` runs: "serial", "thread", "process" or "gpu". "auto" measures the
            first batches, moves to the best of these, and keeps that choice through `reset`.
        workers: How many threads or processes. By default one for each usable core, up to 8.
        max_bytes: `update` blocks while the batches that wait to be scored take this much. A larger
            batch passes alone.
        distributed: Score together with the other ranks of torch.distributed's process group. A
            metric without `merge` is then scored on rank 0, and its values do not reach `on_batch`.
        on_batch: Called as `on_batch(index, values)` from within your calls to the pool, in batch
            order, with what each metric's `update` returned, by name.
        stall_after: Warn, with its stack, about a worker that spends this long on one batch.
    """

    def __init__(
        self,
        metrics: Metrics,
        *,
        strategy: str = "thread",
        workers: int | None = None,
        max_bytes: int = 2**29,
        distributed: bool = False,
        on_batch: Callable[[int, dict[str, Any]], object] | None = None,
        stall_after: float | None = 60.0,
    ) -> None:
        self._pool = Pool(
            metrics,
            strategy=strategy,
            workers=workers,
            distributed=distributed,
            max_bytes=max_bytes,
            on_batch=on_batch,
            stall_after=stall_after,
        )
        weakref.finalize(self, self._pool.abort, reason="it was dropped without being closed")
        try:
            self._pool.start()
        except BaseException as error:
            self._pool.abort(error)
            raise

    def update(
        self, /, *args: Any, samples: int | None = None, index: int | None = None, **kwargs: Any
    ) -> None:
        """Give every metric a snapshot of `args`. Blocks only while the backlog is at `max_bytes`.

        `samples` is the batch's size where its shape does not tell. `index` is its position in the
        serial order, where that is not the order of the calls. Any other keyword goes to each
        metric whose `update` takes it.

        On ranks, `index` is `step * world_size + rank` by default. Give it if one epoch is fed from
        several loaders.
        """
        self._pool.update(args, kwargs, samples, index)

    def peek(self) -> Snapshot:
        """The last finished snapshot. It may lag, and never waits for a worker or a rank.

        It has `metrics`, `batches` and `samples`, which all cover the same batches.
        """
        return self._pool.peek()

    def compute(self) -> dict[str, Any]:
        """Wait for every batch, and give the scores by name. More updates may follow."""
        return self._pool.compute().metrics

    def reset(self) -> None:
        """Start a new epoch with the same workers, or with new ones if any has failed."""
        self._pool.reset()

    def close(self, timeout: float | None = 5.0) -> bool:
        """Give the backlog `timeout` seconds, then end the workers. Says whether all went in time.

        Raises a metric's failure that no call has raised yet.
        A process that is late is killed. A thread cannot be, so it is left as a daemon.
        """
        return self._pool.close(duration("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._pool.abort(error)

    def __reduce__(self) -> Any:
        raise InputError("An AsyncEvaluator cannot be copied. Create one in each process.")


def pool_of(evaluator: AsyncEvaluator) -> Pool:
    """For evalkit's own loops. The pool ends when the evaluator is dropped."""
    return evaluator._pool
