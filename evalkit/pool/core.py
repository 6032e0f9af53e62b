"""The pool behind `AsyncEvaluator`. `evaluate` and the integrations use more of it than users."""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import Any

from evalkit.base.checks import duration, whole_number
from evalkit.base.errors import InputError
from evalkit.base.scores import Flat
from evalkit.batches.counting import count_samples
from evalkit.batches.packing import Packed, pack, pack_plain, tiny_size
from evalkit.batches.transfer import off_host
from evalkit.metrics.contract import accepts, needs_no_copy
from evalkit.metrics.names import directions
from evalkit.pool.follower import Follower
from evalkit.pool.history import History
from evalkit.pool.messages import Batch, BatchInterrupted, Purpose
from evalkit.pool.metric_set import Metrics, MetricSet
from evalkit.pool.peeking import RunningScore, Snapshot
from evalkit.pool.ranks.backend import AcrossRanks
from evalkit.pool.shrinking import LARGE, all_shrink, shrunk
from evalkit.pool.strategies.strategy import Choice, Options, Strategy, checked_strategy
from evalkit.timing.labels import printable
from evalkit.timing.phases import PACKING, Phase, timed
from evalkit.timing.record import Scoring
from evalkit.timing.recorder import Active
from evalkit.workers.failure import describe
from evalkit.workers.threads import GRACE, cpu_autocast

_PEEK = Phase("peek")


class Pool:
    """Nothing runs until `start`, so an owner can arrange for `abort` before that."""

    def __init__(
        self,
        metrics: Metrics,
        *,
        strategy: str,
        workers: int | None,
        distributed: bool,
        max_bytes: int = 2**29,
        on_batch: Callable[[int, dict[str, Any]], object] | None = None,
        stall_after: float | None = 60.0,
        choice: Choice | None = None,
        history: dict[str, History] | None = None,
    ) -> None:
        """The metrics go on from `history`, and their last `compute` brings it up to date."""
        self.strategy = checked_strategy(strategy, workers)
        if on_batch is not None and not callable(on_batch):
            raise InputError(f"on_batch must be a function of (index, values), not {on_batch!r}.")
        max_bytes = whole_number("max_bytes", max_bytes)
        options = Options(workers, max_bytes, duration("stall_after", stall_after), on_batch)
        if not distributed:
            options = dataclasses.replace(options, choice=choice or Choice())
        with timed.scorer_init:
            merges = distributed or self.strategy.has_workers
            self._follower = Follower(metrics, {} if history is None else history, merges=merges)
        self._has_heirs = history is not None
        self.metrics = self._follower.metrics
        self.ranks = AcrossRanks(self.metrics, options, self.strategy) if distributed else None
        self.backend: Strategy = self.ranks or self.strategy(self.metrics, options)
        self.is_open = True
        self._process = os.getpid()
        self._reported: BaseException | None = None  # to the caller, so `close` need not raise it
        self._begin_epoch()

    def start(self) -> None:
        self.backend.start()

    def _begin_epoch(self) -> None:
        self._running = RunningScore(tuple(self.metrics.templates))
        self._updates = 0
        self._given: set[int] = set()  # as index=
        self._last_index = -1
        self._described: tuple[object, ...] = ()

    def _renew(self) -> None:
        self._follower.renew(self._prepared_for)

    def _prepared_for(self, metrics: MetricSet) -> Strategy:
        """Other metrics, or one that can no longer have several copies, need new workers."""
        self._in_order = bool(metrics.in_order) and not self.ranks
        self._all_shrink = all_shrink(metrics)
        self._copies = not all(map(needs_no_copy, metrics.templates.values()))
        self._keywords: set[str] = set()  # that some metric is known to take
        self._running.names = tuple(metrics.templates)
        if metrics is not self.metrics:
            self.backend, self.metrics = self.backend.with_metrics(metrics), metrics
            self.backend.start()
        return self.backend

    def update(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], samples: int | None, index: int | None
    ) -> int:
        """Gives the batch's index."""
        self._poll()
        if self._updates == 1 or self._follower.moves:
            self._follower.before_batch(self._updates)
        if self._follower.is_due:
            self._renew()
        if samples is None:
            samples = count_samples(*(args or kwargs.values()))
        else:
            samples = whole_number("samples", samples, 0)
        if not kwargs and (size := tiny_size(args)):
            number = self._checked_index(index)
            batch = Batch(number, Packed(b"", [*args]), samples, cpu_autocast(), (), False, size)
        else:
            batch = self._packed(args, kwargs, samples, index)
        try:
            self.backend.submit(batch)
        except BaseException as error:
            self._reported = error
            raise
        finally:
            if (news := (Active.changes, self.backend.reason)) != self._described:
                self._described = news
                self._describe(batch)
        self._updates += 1
        self._last_index = batch.number
        if index is not None:
            self._given.add(batch.number)
        return batch.number

    def _packed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], samples: int | None, index: int | None
    ) -> Batch:
        if kwargs:
            self._check_keywords(kwargs)
            args = (*args, *kwargs.values())
        if (packed := pack_plain(args)) is None:
            with PACKING:
                packed = pack(args)
        small = self._shrunk(packed) if self._all_shrink and not kwargs else None
        number, autocast = self._checked_index(index), cpu_autocast()
        return Batch(number, small or packed, samples, autocast, tuple(kwargs), small is not None)

    def _shrunk(self, packed: Packed) -> Packed | None:
        """None unless a large batch would be copied."""
        backend = self.backend.running
        is_copied = not backend.on_device and (
            backend.has_workers or self._copies or off_host(packed)
        )
        return shrunk(self.metrics, packed) if is_copied and packed.nbytes >= LARGE else None

    def _check_keywords(self, kwargs: dict[str, Any]) -> None:
        for keyword in kwargs.keys() - self._keywords:
            if not any(accepts(metric, keyword) for metric in self.metrics.templates.values()):
                raise InputError(f"No metric's update() takes {keyword}=. Check its spelling.")
            self._keywords.add(keyword)

    def _checked_index(self, index: int | None) -> int:
        if self._updates and (index is not None) != bool(self._given):
            raise InputError("Give index= with every batch of an epoch, or with none.")
        if index is None:
            return self.ranks.next_index() if self.ranks else self._updates
        index = whole_number("index", index, 0)
        if index in self._given:
            raise InputError(f"Batch {index} was given twice. Each index= must occur once.")
        if self._in_order and index < self._last_index:
            raise InputError(
                f"Batch {index} came after batch {self._last_index}, but the metric "
                f"{self.metrics.in_order[0]!r} is not mergeable, and needs its batches in order."
            )
        if self.ranks:
            self.ranks.expect_given_indices()
        return index

    def _describe(self, batch: Batch) -> None:
        """Tell the running profiles what their findings and forecasts need to know."""
        metrics = self.metrics
        for recorder in Active.recorders:
            recorder.scoring = Scoring(
                (self.strategy if self.strategy.is_fixed else self.backend.running).name,
                (self.backend if self.strategy.is_fixed else self.backend.running).workers,
                tuple(map(printable, metrics.mergeable)),
                tuple(map(printable, metrics.in_order)),
                {printable(name): kind for name, kind in metrics.kinds.items()},
                batch.packed.nbytes,
                printable(self.backend.reason),
            )

    def skip(self) -> None:
        """Skip one batch index, so that rank 0 does not wait for that batch."""
        if self.ranks:
            if self._follower.is_due:
                self._renew()
            self.ranks.skip()

    def peek(self) -> Snapshot:
        running = self._running
        if self.is_open:
            self._poll()
            stale = self.ranks.in_epoch if self.ranks else running.snapshot.batches < self._updates
            if stale and not running.refreshing and time.monotonic() >= running.next_at:
                if self._follower.is_due:
                    self._renew()
                with _PEEK:
                    running.refresh(self.backend.peek)
        return running.snapshot

    def is_up_to_date(self) -> bool:
        """Whether `last_snapshot` has every batch. If not, a peek begins, whatever it costs."""
        self._running.next_at = 0.0
        return self.peek().batches >= self._updates

    @property
    def last_snapshot(self) -> Snapshot:
        return self._running.snapshot

    def compute(self, purpose: Purpose = "compute", *, allow_empty: bool = False) -> Snapshot:
        self._poll()
        if self._follower.is_due or purpose == "compute":
            self._renew()
        if self._has_heirs and purpose == "last":
            purpose = "hand on"
        try:
            part = self.backend.collect(purpose).finished(purpose)
        except BaseException as error:
            self._reported = error
            raise
        self._follower.note(part)
        if not part.batches and allow_empty:
            return Snapshot()
        if not part.batches:
            raise InputError(
                "There are no batches to score. Check that the loader is not empty or used up."
            )
        for name, failure in part.failures.items():
            raise failure.error(f"The metric {name!r} failed to compute")
        self._running.accept(part)
        for recorder in Active.recorders:  # with only those that JSON can hold
            flat, signs = Flat.of(part.scores), directions(self.metrics.templates, part.scores)
            recorder.scores = {printable(k): it for k, it in flat.items() if abs(it) < 1e308}
            recorder.directions = {
                printable(k): signs.get(k, 0) for k, it in flat.items() if isinstance(it, float)
            }
        return Snapshot(
            {n: part.scores[n] for n in self._running.names}, part.samples, part.batches
        )

    def reset(self) -> None:
        self._check_open()
        self._follower.reset()
        self.backend = self.backend.reset()
        self._begin_epoch()
        self.backend.start()

    def give_up_epoch(self, error: BaseException | None) -> None:
        """After an `error` in the loop, the other ranks must not wait for this one's batches."""
        if self.ranks and self.is_open and error is not None:
            self.ranks.end_exchange(describe(error))

    def close(self, timeout: float | None) -> bool:
        if not self.is_open or self._is_inherited():
            return True
        finished = True
        try:
            finished = self.backend.drain(timeout)
        finally:
            ended = self._stop(GRACE if finished else 0.25)
        if (failure := self._unreported()) is not None:
            raise failure
        return finished and ended

    def abort(self, error: BaseException | None = None, reason: str = "") -> None:
        """Close it without waiting for the backlog. A metric's failure becomes a note."""
        if self.is_open and not self._is_inherited():
            self._stop(GRACE, reason if error is None else describe(error))
            if error is not None and (failure := self._unreported()) not in (None, error):
                error.add_note(f"Meanwhile, in the background: {failure}")

    def _stop(self, grace: float, reason: str = "") -> bool:
        ended = self.backend.stop(grace, reason)
        self.is_open = False  # only now, so that an interrupted stop is tried again
        return ended

    def _unreported(self) -> BaseException | None:
        failure = self.backend.failure
        known = failure is self._reported or isinstance(failure, BatchInterrupted)
        return None if known else failure

    def _is_inherited(self) -> bool:
        """A serial pool works in a fork, as a copy. Any other has left its threads behind."""
        return self.backend.has_workers and os.getpid() != self._process

    def _check_open(self) -> None:
        if self._is_inherited():
            raise InputError(
                "This AsyncEvaluator belongs to the parent process, and a forked child cannot use "
                "its workers. Create one in the child."
            )
        if not self.is_open:
            raise InputError(
                "This AsyncEvaluator is closed. Call compute() inside its `with` block, or create "
                "a new one."
            )

    def _poll(self) -> None:
        if self.backend.has_workers or not self.is_open:
            self._check_open()
        try:
            self.backend.poll()
        except BaseException as error:
            self._reported = error
            raise
