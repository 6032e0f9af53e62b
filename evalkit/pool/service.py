"""What a metric worker process runs."""

import contextlib
import os
from typing import Any, NamedTuple

from evalkit.pool.scorer import Batch, MetricFailed, Partial, Scorer
from evalkit.timing.lines import LineTracer, Place, Timings
from evalkit.timing.recorder import Active, Recorder
from evalkit.workers.arena import ArenaReader
from evalkit.workers.child import Owner
from evalkit.workers.failure import Failure
from evalkit.workers.threads import yield_to_the_model

SLOT = 24  # bytes of the board, a small file in which each worker writes the batch that it is on


class Hello(NamedTuple):
    slot: int
    wants_values: bool


class _Service:
    def __init__(self, owner: Owner) -> None:
        self._scorer = Scorer(owner.receive(), remote=True)
        self._board = owner.descriptors[0] if owner.descriptors else None
        self._reader = ArenaReader(owner.descriptors[1]) if len(owner.descriptors) > 1 else None
        self._hello = Hello(0, False)
        self._keeps_inputs = False
        self._tracer: LineTracer | None = None
        self._places: tuple[Place, ...] = ()
        self._told: dict[tuple[Place, int], tuple[int, float]] = {}

    def handle(self, work: Any) -> Any:
        if isinstance(work, Hello):
            self._hello = work
            return None
        if isinstance(work, list):
            results = [self._score(*task) for task in work]
            self._post("")
            return results
        if work is None:
            self._scorer.reset()
            return Partial()
        return self._scorer.report(work)

    def _score(self, names: tuple[str, ...], batch: Batch, alone: bool) -> tuple[Any, bool]:
        """Lend a metric the shared memory itself, until one turns out to keep what it is given."""
        self._post(batch.place)
        if self._reader is not None:
            batch = batch._replace(packed=self._reader.open(batch.packed))
        values = self._scorer.score(names, batch, yours=alone and not self._keeps_inputs)
        values = values if self._hello.wants_values else {}
        del batch
        kept = self._reader is not None and self._reader.still_in_use()
        self._keeps_inputs |= kept
        return values, kept

    def _post(self, place: object) -> None:
        if self._board is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._board, f"{place:<{SLOT}}".encode(), self._hello.slot * SLOT)

    def tracing(self, places: tuple[Place, ...]) -> contextlib.AbstractContextManager[Any]:
        if places and (self._tracer is None or self._places != places):
            self._tracer, self._places, self._told = LineTracer.at(places), places, {}
        return self._tracer.this_thread() if places and self._tracer else contextlib.nullcontext()

    def new_timings(self) -> Timings:
        news = []
        for place, line, hits, seconds in self._tracer.timings() if self._tracer else ():
            old_hits, old_seconds = self._told.get((place, line), (0, 0.0))
            self._told[place, line] = hits, seconds
            news.append((place, line, hits - old_hits, seconds - old_seconds))
        return news


def serve(owner: Owner) -> None:
    service, recorder = _Service(owner), Recorder()
    yield_to_the_model()
    while True:
        work, recording, places = owner.receive()
        Active.become((recorder,) if recording else ())
        result = error = None
        try:
            with service.tracing(places):
                result = service.handle(work)
        except MetricFailed as failed:
            error = str(failed), Failure.of(failed.__cause__ or failed)
        owner.reply((result, error, recorder.drain(), service.new_timings() if places else []))
        del work, result
