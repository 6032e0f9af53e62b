"""Metrics run in worker threads: cheap to feed, and of use when they release the GIL."""

import threading

from evalkit.pool.messages import Message, Take
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.scorer import Scorer
from evalkit.pool.strategies.backlog import Job
from evalkit.pool.strategies.dispatcher import Dispatcher
from evalkit.pool.strategies.strategy import Options
from evalkit.timing.phases import timed
from evalkit.timing.recorder import tracing_lines
from evalkit.workers.threads import Modes, cap_this_thread, lower_priority, stack_of, threads_each


class Threads(Dispatcher):
    name, position = "thread", 1

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        super().__init__(metrics, options)
        with timed.scorer_init:
            copies = [own.copies() for own in self._metrics_of]
            self._scorers = [Scorer(it, originals=metrics.originals_in(it)) for it in copies]

    def _take(self, message: Take) -> None:
        copies = [own.copies(message.metrics) for own in self._metrics_of]
        self._tell(message._replace(metrics=copies))

    def _new_worker(self, slot: int, name: str) -> "_Worker":
        return _Worker(name, self._scorers[slot], threads_each(self.workers))


class _Worker:
    def __init__(self, name: str, scorer: Scorer, threads: int) -> None:
        self.name, self._scorer, self._threads = name, scorer, threads
        self._current: int | None = None
        self._interrupted = False

    def begin(self) -> None:
        cap_this_thread(self._threads)
        lower_priority()

    def score(self, names: tuple[str, ...], jobs: list[Job]) -> None:
        with tracing_lines(), Modes().applied():
            for job in jobs:
                if not self._interrupted:
                    self._current = job.number
                    may_keep = job.readers == 1 and not job.pinned
                    job.values |= self._scorer.score(names, job.load(), may_keep)
        self._current = None

    def answer(self, message: Message) -> PartialResult:
        with tracing_lines():
            return self._scorer.answer(message)

    def position(self, driver: threading.Thread) -> tuple[int | None, str]:
        return self._current, stack_of(driver)

    def interrupt(self) -> None:
        self._interrupted = True
