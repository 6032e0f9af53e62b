"""The work that waits for a worker: who may take which, and how much at once."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evalkit.pool.messages import Batch, Message
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.strategies.strategy import Deliver

GROUP_SECONDS = 0.025  # small batches travel together, in about this much work at a time
MAX_GROUP = 256


@dataclass(eq=False)
class Job:
    """A copy of a batch, which waits for one or more workers."""

    number: int
    nbytes: int
    load: Callable[[], Batch]  # waits for any copy from a device
    release: Callable[[], None] = lambda: None
    pinned: bool = False  # in page-locked memory, which a metric must not keep
    turn: int = 0
    readers: int = 0  # the workers that will score it
    done: int = 0
    kept: bool = False  # a metric still holds a view of its memory
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Request:
    """Every worker answers it, after the batches before it and before any later one."""

    message: Message
    counts: PartialResult
    deliver: Deliver
    turn: int = 0
    answers: dict[int, PartialResult] = field(default_factory=dict)


class Backlog:
    """Not thread-safe: the dispatcher's lock guards it."""

    def __init__(self, mergeable: tuple[str, ...], owned: list[tuple[str, ...]]) -> None:
        """`owned` names, for each worker, the metrics that no other worker has."""
        self._shared: tuple[tuple[str, ...], deque[Job]] = mergeable, deque()
        self._own: list[tuple[tuple[str, ...], deque[Job]]] = [(it, deque()) for it in owned]
        self._queues = [jobs for names, jobs in (self._shared, *self._own) if names]
        self._requests: list[deque[Request]] = [deque() for _ in owned]
        self._turns = itertools.count()

    def add_job(self, job: Job) -> None:
        job.turn, job.readers = next(self._turns), len(self._queues)
        for jobs in self._queues:
            jobs.append(job)

    def add_request(self, request: Request) -> None:
        request.turn = next(self._turns)
        for requests in self._requests:
            requests.append(request)

    def take(
        self, worker: int, seconds_each: float
    ) -> tuple[tuple[str, ...], list[Job]] | Request | None:
        """The worker's oldest work: a request, or some jobs and the metrics that they are for."""
        requests = self._requests[worker]
        before = requests[0].turn if requests else math.inf
        due = [it for it in (self._own[worker], self._shared) if it[1] and it[1][0].turn < before]
        if not due:
            return requests.popleft() if requests else None
        names, jobs = min(due, key=lambda it: it[1][0].turn)
        most = min(MAX_GROUP, max(1, int(GROUP_SECONDS / seconds_each)))
        if jobs is self._shared[1]:  # leave the other workers their share
            most = min(most, -(-len(jobs) // len(self._own)))
        group: list[Job] = []
        while jobs and jobs[0].turn < before and len(group) < most:
            group.append(jobs.popleft())
        return names, group

    def has_only_a_few_jobs(self) -> bool:
        return not any(self._requests) and all(len(it) < MAX_GROUP for it in self._queues)

    def clear(self, but_for: type | tuple[()] = ()) -> list[Job]:
        """Gives each dropped job once for each worker that would have scored it."""
        dropped = [job for jobs in self._queues for job in jobs]
        for jobs in self._queues:
            jobs.clear()
        for requests in self._requests:
            kept = [request for request in requests if isinstance(request.message, but_for)]
            requests.clear()
            requests.extend(kept)
        return dropped

    def __bool__(self) -> bool:
        return any(self._queues) or any(self._requests)
