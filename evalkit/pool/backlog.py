"""The tasks that wait for a worker: who may take which, and how many at once."""

import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalkit.pool.scorer import Batch, Partial, Purpose

GROUP_SECONDS = 0.025  # small tasks travel together, in about this much work at a time
MAX_GROUP = 256


@dataclass(eq=False)
class Job:
    """A batch in the backlog. `load` gives it, once any copy from a device has finished."""

    place: int
    nbytes: int
    load: Callable[[], Batch]
    release: Callable[[], None] = lambda: None
    pinned: bool = False  # in page-locked memory, which a metric must not be left to keep
    tasks: int = 0
    done: int = 0
    kept: bool = False  # a metric still holds a view of its memory
    values: dict[str, Any] = field(default_factory=dict)

    @property
    def spare(self) -> bool:
        """Whether the worker that has it may give it to a metric without a copy."""
        return self.tasks == 1 and not self.pinned


@dataclass(eq=False)
class Gathering:
    """A request that every worker answers, after the batches before it and before any later."""

    purpose: Purpose | None  # None resets the metrics
    counts: Partial
    parts: dict[int, Partial] = field(default_factory=dict)
    future: "Future[Partial]" = field(default_factory=Future)


class Task(NamedTuple):
    turn: int
    work: Job | Gathering
    names: tuple[str, ...] = ()


class Backlog:
    """Not thread-safe: the crew's lock guards it."""

    def __init__(self, spread: tuple[str, ...], owned: list[tuple[str, ...]]) -> None:
        self._spread, self._owned = spread, owned
        self._shared: deque[Task] = deque()
        self._own: list[deque[Task]] = [deque() for _ in owned]
        self._turns = itertools.count()

    def add_job(self, job: Job) -> None:
        turn = next(self._turns)
        routes = [(self._shared, self._spread), *zip(self._own, self._owned, strict=True)]
        tasks = [(queue, Task(turn, job, names)) for queue, names in routes if names]
        job.tasks = len(tasks)
        for queue, task in tasks:
            queue.append(task)

    def add_gathering(self, gathering: Gathering) -> None:
        task = Task(next(self._turns), gathering)
        for queue in self._own:
            queue.append(task)

    def take(self, worker: int, seconds_each: float) -> list[Task]:
        """The worker's next tasks, oldest first: jobs, or one gathering."""
        own, shared = self._own[worker], self._shared
        most = min(MAX_GROUP, max(1, int(GROUP_SECONDS / seconds_each)))
        fair_share = -(-len(shared) // len(self._own))
        tasks: list[Task] = []
        while len(tasks) < most and (own or shared):
            queue = own if own and (not shared or own[0].turn <= shared[0].turn) else shared
            if isinstance(queue[0].work, Gathering):
                return tasks or [queue.popleft()]
            if queue is shared and (fair_share := fair_share - 1) < 0:
                break
            tasks.append(queue.popleft())
        return tasks

    def clear(self) -> list[Task]:
        queues = [self._shared, *self._own]
        dropped = [task for queue in queues for task in queue]
        for queue in queues:
            queue.clear()
        return dropped

    def __bool__(self) -> bool:
        return bool(self._shared) or any(self._own)
