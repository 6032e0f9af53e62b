"""The reference strategy: metrics run on the calling thread, on the CPU."""

from typing import Self

import torch

from evalkit.base.system.interrupts import Lock
from evalkit.batches.transfer import move_array, off_host
from evalkit.pool.messages import Batch, BatchInterrupted, Purpose, Resume, Take
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult, add_samples
from evalkit.pool.scorer import Scorer
from evalkit.pool.strategies.strategy import Options, Strategy
from evalkit.timing.phases import HAND_OVER, timed

CPU = torch.device("cpu")


def on_host(batch: Batch) -> Batch:
    if not off_host(batch.packed):
        return batch
    with HAND_OVER:
        return batch.with_arguments(batch.packed.map(lambda array: move_array(array, CPU)))


class Serial(Strategy):
    name, position = "serial", 0

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        super().__init__(metrics, options)
        self._names = tuple(metrics.templates)
        self._lock = Lock()  # another rank's peek is answered from another thread
        self._samples: int | None = 0
        self._batches = 0
        with timed.scorer_init:
            own = metrics.templates if metrics.built else metrics.copies()
            self._scorer = Scorer(own, originals=metrics.originals_in(own))

    def _take(self, message: Take) -> None:
        copies = {} if self.metrics.built else self.metrics.copies(message.metrics)
        with self._lock:
            self._scorer.take(message._replace(metrics=copies))

    def submit(self, batch: Batch) -> None:
        with self._lock:
            batch = self._moved(batch)
            try:
                values = self._score(batch)
                self._samples = add_samples(self._samples, batch.samples)
                self._batches += 1
            except BaseException as error:
                interrupted = not isinstance(error, Exception)
                self.failure = BatchInterrupted.at(batch.number) if interrupted else error
                raise
        if self.options.on_batch is not None:
            self.options.on_batch(batch.number, values)

    def _moved(self, batch: Batch) -> Batch:
        return batch if batch.tiny_size else on_host(batch)

    def _score(self, batch: Batch) -> dict[str, object]:
        return self._scorer.score(self._names, batch, may_keep=False)

    def collect(self, purpose: Purpose) -> PartialResult:
        with self._lock:
            part = self._scorer.report(purpose)
            part.samples, part.batches = self._samples, self._batches
        return part

    def state(self) -> Resume:
        """The metrics themselves, for another strategy to go on with."""
        return Resume(self._scorer.metrics, self._scorer.taken, self._samples, self._batches)

    def reset(self) -> Self:
        with self._lock:
            self.failure, self._samples, self._batches = None, 0, 0
        return self
