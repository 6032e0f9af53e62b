"""The reference strategy: metrics run on the calling thread, on the CPU."""

from concurrent.futures import Future

import torch

from evalkit.base.interrupts import Lock
from evalkit.pool.backend import Options
from evalkit.pool.roster import Roster
from evalkit.pool.scorer import Batch, CutShort, Partial, Purpose, Scorer, add_samples
from evalkit.timing.phases import HAND_OVER, timed
from evalkit.workers.transfer import move_array, off_host

CPU = torch.device("cpu")


class Serial:
    workers = 0

    def __init__(self, roster: Roster, options: Options) -> None:
        self.failure: BaseException | None = None
        self._names = tuple(roster.templates)
        self._on_batch = options.on_batch
        self._lock = Lock()  # another rank's peek is answered from another thread
        self._samples: int | None = 0
        self._batches = 0
        with timed.scorer_init:
            self._scorer = Scorer(roster.templates if roster.built else roster.copies())

    def submit(self, batch: Batch) -> None:
        with self._lock:
            batch = self._placed(batch)
            try:
                values = self._score(batch)
                self._samples = add_samples(self._samples, batch.samples)
                self._batches += 1
            except BaseException as error:
                self.failure = error if isinstance(error, Exception) else CutShort.at(batch.place)
                raise
        if self._on_batch is not None:
            self._on_batch(batch.place, values)

    def _placed(self, batch: Batch) -> Batch:
        if not off_host(batch.packed):
            return batch
        with HAND_OVER:
            return batch._replace(packed=batch.packed.map(lambda array: move_array(array, CPU)))

    def _score(self, batch: Batch) -> dict[str, object]:
        return self._scorer.score(self._names, batch, yours=False)

    def gather(self, purpose: Purpose) -> "Future[Partial]":
        future: Future[Partial] = Future()
        with self._lock:
            part = self._scorer.report(purpose)
            part.samples, part.batches = self._samples, self._batches
        future.set_result(part)
        return future

    def wait(self, future: "Future[Partial]") -> Partial:
        self.attend()
        return future.result()

    def attend(self) -> None:
        if self.failure is not None:
            raise self.failure

    def reset(self) -> None:
        with self._lock:
            self._scorer.reset()
            self.failure, self._samples, self._batches = None, 0, 0

    def close(self, timeout: float | None, reason: str = "") -> bool:
        return True
