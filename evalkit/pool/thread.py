"""Metrics run in worker threads: cheap to feed, and of use when they release the GIL."""

import threading
from typing import cast

from evalkit.pool.background import Background
from evalkit.pool.backlog import Job, Task
from evalkit.pool.crew import Crew
from evalkit.pool.scorer import Partial, Purpose, Scorer
from evalkit.timing.phases import timed
from evalkit.timing.recorder import tracing_lines
from evalkit.workers.threads import cap_this_thread, stack_of, threads_each, yield_to_the_model


class Threads(Background):
    def _hire(self, crew: Crew) -> None:
        for slot, roster in enumerate(self._rosters):
            with timed.scorer_init:
                scorer = Scorer(roster.copies())
            crew.hire(_Worker(f"{self._options.lane} {slot}", scorer, threads_each(self.workers)))


class _Worker:
    def __init__(self, name: str, scorer: Scorer, threads: int) -> None:
        self.name, self._scorer, self._threads = name, scorer, threads
        self._place: int | None = None
        self._wanted = True

    def begin(self) -> None:
        cap_this_thread(self._threads)
        yield_to_the_model()

    def score(self, tasks: list[Task]) -> None:
        with tracing_lines():
            for task in tasks:
                job = cast(Job, task.work)
                if self._wanted:
                    self._place = job.place
                    job.values |= self._scorer.score(task.names, job.load(), yours=job.spare)
        self._place = None

    def report(self, purpose: Purpose | None) -> Partial:
        if purpose is None:
            self._scorer.reset()
        with tracing_lines():
            return self._scorer.report(purpose or "peek")

    def whereabouts(self, driver: threading.Thread) -> tuple[int | None, str]:
        return self._place, stack_of(driver)

    def interrupt(self) -> None:
        self._wanted = False

    def close(self) -> None:
        pass
