"""What a metric worker process runs, and the messages that it exchanges with its owner."""

import contextlib
import os
from typing import Any, NamedTuple

from evalkit.batches.arena import ArenaReader
from evalkit.pool.messages import Batch, Message, MetricFailed, Take
from evalkit.pool.scorer import Scorer
from evalkit.timing.lines import LineTracer, Location, Timings
from evalkit.timing.recorder import Active, Portable, Recorder
from evalkit.workers.child import Owner
from evalkit.workers.failure import Failure
from evalkit.workers.threads import Modes, lower_priority

SLOT = 24  # bytes of the progress file, in which each worker writes the batch that it is on


class Setup(NamedTuple):
    slot: int
    wants_values: bool


class Score(NamedTuple):
    names: tuple[str, ...]
    batches: list[Batch]
    only_reader: bool  # no other worker gets these batches


class Envelope(NamedTuple):
    message: Setup | Score | Message
    record_spans: bool
    trace: tuple[Location, ...]


class Reply(NamedTuple):
    value: Any
    error: tuple[str, Failure] | None  # if a metric failed: the message, and its own error
    spans: list[Portable]
    lines: Timings


class _WorkerProcess:
    def __init__(self, owner: Owner) -> None:
        self._progress, self._shelf, arena, *_ = *owner.descriptors, None, None, None
        self._scorer = Scorer(owner.receive().opened(self._shelf), remote=True)
        self._arena = None if arena is None else ArenaReader(arena)
        self._setup = Setup(0, False)
        self._keeps_inputs = False
        self._tracer: LineTracer | None = None
        self._traced: tuple[Location, ...] = ()
        self._reported: dict[tuple[Location, int], tuple[int, float]] = {}

    def handle(self, message: Setup | Score | Message) -> Any:
        if isinstance(message, Setup):
            self._setup = message
            return None
        if isinstance(message, Score):
            with Modes().applied():
                results = [self._score(message, batch) for batch in message.batches]
            self._show_progress("")
            return results
        if isinstance(message, Take):
            parcel = message.metrics
            message = message._replace(metrics=parcel.opened(self._shelf) if parcel else {})
        return self._scorer.answer(message)

    def _score(self, message: Score, batch: Batch) -> tuple[Any, bool]:
        """Give a metric the shared memory itself, until one turns out to keep what it is given."""
        self._show_progress(batch.number)
        if self._arena is not None:
            batch = batch.with_arguments(self._arena.open(batch.packed))
        may_keep = message.only_reader and not self._keeps_inputs
        values = self._scorer.score(message.names, batch, may_keep)
        values = values if self._setup.wants_values else {}
        del batch
        kept = self._arena is not None and self._arena.still_in_use()
        self._keeps_inputs |= kept
        return values, kept

    def _show_progress(self, index: object) -> None:
        if self._progress is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._progress, f"{index:<{SLOT}}".encode(), self._setup.slot * SLOT)

    def tracing(self, wanted: tuple[Location, ...]) -> contextlib.AbstractContextManager[Any]:
        if wanted and (self._tracer is None or self._traced != wanted):
            self._tracer, self._traced, self._reported = LineTracer.at(wanted), wanted, {}
        return self._tracer.this_thread() if wanted and self._tracer else contextlib.nullcontext()

    def new_timings(self) -> Timings:
        new = []
        for location, line, hits, seconds in self._tracer.timings() if self._tracer else ():
            old_hits, old_seconds = self._reported.get((location, line), (0, 0.0))
            self._reported[location, line] = hits, seconds
            new.append((location, line, hits - old_hits, seconds - old_seconds))
        return new


def serve(owner: Owner) -> None:
    worker, recorder = _WorkerProcess(owner), Recorder()
    lower_priority()
    while True:
        message, record_spans, trace = owner.receive()
        Active.become((recorder,) if record_spans else ())
        value = error = None
        try:
            with worker.tracing(trace):
                value = worker.handle(message)
        except MetricFailed as failed:
            error = str(failed), Failure.of(failed.__cause__ or failed)
        owner.reply(Reply(value, error, recorder.drain(), worker.new_timings() if trace else []))
        del message, value
