"""`AsyncEvaluator`: metrics under any strategy, behind one `update` and one `compute`."""

import os
import time
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from evalkit.base.checks import duration, one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.base.interrupts import uninterrupted
from evalkit.batches.counting import count_samples
from evalkit.metrics.contract import accepts
from evalkit.pool.across_ranks import AcrossRanks
from evalkit.pool.backend import Backend, Options
from evalkit.pool.gpu import Gpu, require_accelerator
from evalkit.pool.peeking import RunningScore, Snapshot
from evalkit.pool.process import Processes
from evalkit.pool.roster import Metrics, Roster
from evalkit.pool.scorer import Batch, CutShort, Purpose
from evalkit.pool.serial import Serial
from evalkit.pool.thread import Threads
from evalkit.timing.labels import printable
from evalkit.timing.phases import PACKING, Phase, timed
from evalkit.timing.record import Scoring
from evalkit.timing.recorder import Active
from evalkit.workers.failure import describe
from evalkit.workers.packing import pack
from evalkit.workers.threads import Modes

T = TypeVar("T")

STRATEGIES: dict[str, Callable[[Roster, Options], Backend]] = {
    "serial": Serial,
    "thread": Threads,
    "process": Processes,
    "gpu": Gpu,
}
_PEEK = Phase("peek")


class AsyncEvaluator:
    """Scores batches in the background, with the result that a serial loop would give.

    Args:
        metrics: A dict by name, whose metrics are left untouched, or a function that builds one.
        strategy: Where `update` runs: "serial", "thread", "process" or "gpu".
        workers: How many threads or processes. By default one for each usable core, up to 8.
        max_bytes: `update` blocks while the batches that wait to be scored take this much.
        distributed: Score together with the other ranks of torch.distributed's process group.
        on_batch: Called as `on_batch(index, values)` on the calling thread, in batch order, with
            what each metric's `update` returned, by name.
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
        make = STRATEGIES[check_strategy(strategy, workers)]
        if on_batch is not None and not callable(on_batch):
            raise InputError(f"on_batch must be a function of (index, values), not {on_batch!r}.")
        max_bytes = whole_number("max_bytes", max_bytes)
        options = Options(workers, max_bytes, duration("stall_after", stall_after), on_batch)
        with timed.scorer_init:
            roster = Roster.of(metrics)
            if distributed or strategy in ("thread", "process"):
                roster = roster.checked_for_merging()
        self._owner = os.getpid()
        self._keywords: set[str] = set()  # that some metric is known to take
        self._strategy, self._roster, self._distributed = strategy, roster, distributed
        self._in_order = bool(roster.replayed) and not distributed
        self._reported: BaseException | None = None
        self._begin_epoch()
        with uninterrupted():
            self._ranks = AcrossRanks(roster, options, make) if distributed else None
            self._backend: Backend = self._ranks or make(roster, options)
            self._finalizer = weakref.finalize(self, _abandon, self._backend, os.getpid())

    def _begin_epoch(self) -> None:
        self._running = RunningScore(tuple(self._roster.templates))
        self._updates = 0
        self._places: set[int] = set()  # only those given as index=
        self._last_place = -1
        self._described_to: tuple[int, ...] = ()

    def update(
        self, /, *args: Any, samples: int | None = None, index: int | None = None, **kwargs: Any
    ) -> None:
        """Give every metric a snapshot of `args`. Blocks only while the backlog is at `max_bytes`.

        `samples` is the batch's size where its shape does not tell. `index` is its place in the
        serial order, where that is not the order of the calls. Any other keyword goes to each
        metric whose `update` takes it.
        """
        self._attend()
        if samples is None:
            samples = count_samples(*(args or kwargs.values()))
        else:
            samples = whole_number("samples", samples, 0)
        if kwargs:
            self._check_keywords(kwargs)
        with PACKING:
            packed = pack((*args, *kwargs.values()))
        autocast = Modes.current().cpu_autocast
        batch = Batch(self._place(index), packed, samples, autocast, tuple(kwargs))
        if Active.recorders:
            self._describe(batch)
        self._reporting(self._backend.submit, batch)
        self._updates += 1
        self._last_place = batch.place
        if index is not None:
            self._places.add(batch.place)

    def _check_keywords(self, kwargs: dict[str, Any]) -> None:
        for keyword in kwargs.keys() - self._keywords:
            if not any(accepts(metric, keyword) for metric in self._roster.templates.values()):
                raise InputError(f"No metric's update() takes {keyword}=. Check its spelling.")
            self._keywords.add(keyword)

    def _skip(self) -> None:
        """A batch gets no update, and the other ranks' later batches must keep their order."""
        if self._ranks is not None:
            self._ranks.skip()

    def _give_up(self, error: BaseException) -> None:
        """The loop has failed, and the other ranks must not wait for this epoch's batches."""
        if self._ranks is not None and self._finalizer.alive:
            self._ranks.give_up(describe(error))

    def _place(self, index: int | None) -> int:
        if self._updates and (index is not None) != bool(self._places):
            raise InputError("Give index= with every batch of an epoch, or with none.")
        if index is None:
            return self._ranks.next_place() if self._ranks else self._updates
        place = whole_number("index", index, 0)
        if place in self._places:
            raise InputError(f"Batch {place} was given twice. Each index= must occur once.")
        if self._in_order and place < self._last_place:
            raise InputError(
                f"Batch {place} came after batch {self._last_place}, but the metric "
                f"{self._roster.replayed[0]!r} has no merge() and needs its batches in order."
            )
        if self._ranks:
            self._ranks.expect_given_places()
        return place

    def _describe(self, batch: Batch) -> None:
        """Tell the running profiles what their findings and forecasts need to know."""
        listeners = tuple(recorder.start for recorder in Active.recorders)
        if listeners != self._described_to:
            self._described_to, roster = listeners, self._roster
            scoring = Scoring(
                self._strategy,
                self._backend.workers,
                tuple(map(printable, roster.spread)),
                tuple(map(printable, roster.replayed)),
                {printable(name): kind for name, kind in roster.kinds.items()},
                batch.packed.nbytes,
            )
            for recorder in Active.recorders:
                recorder.scoring = scoring

    def peek(self) -> Snapshot:
        """The last finished snapshot. It may lag, and never waits for a worker or a rank."""
        running = self._running
        if self._finalizer.alive:
            self._attend()
            behind = self._distributed or running.snapshot.batches < self._updates
            if behind and not running.refreshing and time.monotonic() >= running.next_at:
                with _PEEK:
                    running.follow(self._backend.gather("peek"))
        return running.snapshot

    def compute(self) -> dict[str, Any]:
        """Wait for every batch, and give the scores by name. More updates may follow."""
        return self._compute("compute").metrics

    def _compute(self, purpose: Purpose, allow_empty: bool = False) -> Snapshot:
        self._attend()
        backend = self._backend
        part = self._reporting(lambda: backend.wait(backend.gather(purpose)).finished(purpose))
        if not part.batches and allow_empty:
            return Snapshot()
        if not part.batches:
            raise InputError(
                "There are no batches to score. Check that the loader is not empty or used up."
            )
        for name, failure in part.failures.items():
            raise failure.error(f"The metric {name!r} failed to compute")
        self._running.accept(part)
        return Snapshot(
            {n: part.scores[n] for n in self._running.names}, part.samples, part.batches
        )

    def reset(self) -> None:
        """Start a new epoch with the same workers, or with new ones if any has failed."""
        self._check_open()
        self._backend.reset()
        self._begin_epoch()

    @uninterrupted()
    def close(self, timeout: float | None = 5.0) -> bool:
        """Give the backlog `timeout` seconds, then end the workers. Says whether all went in time.

        Raises a metric's failure that no call has raised yet.
        """
        timeout = duration("timeout", timeout)
        if self._is_inherited() or not self._finalizer.detach():
            return True
        ended = self._backend.close(timeout)
        if (failure := self._unreported()) is not None:
            raise failure
        return ended

    def __enter__(self) -> Self:
        return self

    @uninterrupted()
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif not self._is_inherited() and self._finalizer.detach():
            self._backend.close(0, reason=describe(error))
            if (failure := self._unreported()) is not None and failure is not error:
                error.add_note(f"Meanwhile, in the background: {failure}")

    def __reduce__(self) -> Any:
        raise InputError("An AsyncEvaluator cannot be copied. Create one in each process.")

    def _unreported(self) -> BaseException | None:
        failure = self._backend.failure
        return None if failure is self._reported or isinstance(failure, CutShort) else failure

    def _is_inherited(self) -> bool:
        """A serial pool works in a fork, as a copy. Any other has left its threads behind."""
        return os.getpid() != self._owner and not isinstance(self._backend, Serial)

    def _check_open(self) -> None:
        if self._is_inherited():
            raise InputError(
                "This AsyncEvaluator belongs to the parent process, and a forked child cannot use "
                "its workers. Create one in the child."
            )
        if not self._finalizer.alive:
            raise InputError(
                "This AsyncEvaluator is closed. Call compute() inside its `with` block, or create "
                "a new one."
            )

    def _attend(self) -> None:
        self._check_open()
        self._reporting(self._backend.attend)

    def _reporting(self, step: Callable[..., T], *args: Any) -> T:
        """Remember the error that the caller gets, so that `close` does not raise it again."""
        try:
            return step(*args)
        except BaseException as error:
            self._reported = error
            raise


def check_strategy(strategy: str, workers: int | None) -> str:
    """Refuse what cannot work before any time goes into building metrics."""
    if workers is not None:
        whole_number("workers", workers)
    if one_of("strategy", strategy, STRATEGIES) == "gpu":
        require_accelerator()
    return strategy


@uninterrupted()
def _abandon(backend: Backend, owner: int) -> None:
    if os.getpid() == owner:
        backend.close(0, reason="it was dropped without being closed")
