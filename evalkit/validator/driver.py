"""The validator's process, and the thread that gives it one job after another."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

from evalkit.base.errors import BackgroundError
from evalkit.base.system.interrupts import Lock, uninterrupted
from evalkit.evaluation.result import Result
from evalkit.timing.recorder import Active
from evalkit.validator.epochs import Memory, members_of
from evalkit.validator.process import Reply, Request, serve
from evalkit.validator.snapshot import Task, Weights, kept, pickled
from evalkit.validator.store import Store, Stored
from evalkit.validator.tally import Tally
from evalkit.workers import pickling
from evalkit.workers.apart import Bytes
from evalkit.workers.failure import Failure
from evalkit.workers.processes import Child, ChildFailed, ChildOutput
from evalkit.workers.settings import Settings
from evalkit.workers.threads import GRACE, Signal, join_all

LANE = "validator"


class Job(NamedTuple):
    step: Any
    moment: bytes
    arrays: list[Stored]
    weights: Weights
    settings: Settings
    members: dict[str, Any]  # the user's metrics
    submitted: float


Deliver = Callable[[Job, Result | BackgroundError], None]


class Driver:
    """If the process dies, that job fails, and the next one gets a new process."""

    def __init__(self, task: Task, threads: int, deliver: Deliver, tally: Tally) -> None:
        self._threads, self._deliver, self._tally = threads, deliver, tally
        self.is_ready = False  # whether the process has started
        self._for_gpu = task.device.type != "cpu"
        # This pickle is never sent. It finds what cannot go, and which libraries to import ahead.
        trial, arrays = pickled(task)
        self._first_message = trial._replace(data=pickling.dumps(None))
        self.bytes_per_step = len(trial.data) + sum(map(len, arrays))  # at most
        self._store, self.memory = Store(), Memory()
        self.output, self.progress = ChildOutput(), Signal()
        self._jobs: deque[Job] = deque()  # the first is the one that is running
        self._lock, self._work = Lock(), Signal()
        self._child: Child | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._drive, name="evalkit validator", daemon=True)

    @uninterrupted()
    def start(self) -> None:
        """The process gets ready in the background."""
        self._running_child()
        self._thread.start()

    @property
    def pending(self) -> int:
        return len(self._jobs)

    def submit(self, step: Any, task: Task, moment: bytes, arrays: list[Bytes]) -> None:
        settings = Settings.capture(serve, self._threads)
        members, now = members_of(task.evaluation.metrics), time.perf_counter()
        with uninterrupted():  # a Ctrl-C must not leave the store with half of a copy
            stored, weights = kept(self._store, task.as_given, arrays)
            self._jobs.append(Job(step, moment, stored, weights, settings, members, now))
            self._work.send()

    def weights_of(self, model: Module) -> Weights:
        with uninterrupted():
            return kept(self._store, model, [])[1]

    @uninterrupted()
    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._child is not None:
                self._child.kill()
        self._work.send()
        join_all([self._thread], GRACE)
        self._drop_child()
        self._jobs.clear()
        self._store.close()
        self.output.show()

    def _running_child(self) -> Child:
        with self._lock:
            if self._stopped:
                raise BackgroundError("The validator was closed.")
            if self._child is None:
                self._child = Child(
                    f"the {LANE}",
                    serve,
                    self._first_message,
                    self.output,
                    threads=self._threads,
                    label=f"[{LANE}] ",
                    descriptors=self._store.descriptors,
                    for_gpu=self._for_gpu,
                )
            return self._child

    def _ready_child(self) -> Child:
        child = self._running_child()
        if not self.is_ready:
            child.send_setup()
            child.receive()
            self.is_ready = True
            if self._jobs:
                self._tally.late_start += time.perf_counter() - self._jobs[0].submitted
        return child

    def _drop_child(self) -> None:
        with self._lock:
            child, self._child, self.is_ready = self._child, None, False
        if child is not None:
            child.close()

    def _drive(self) -> None:
        try:
            self._ready_child()
        except Exception:  # the first job starts another, and reports why that fails
            self._drop_child()
        while not self._stopped:
            if not self._jobs:
                self._work.wait(60)
                continue
            outcome = self._outcome(job := self._jobs[0])
            if not self._stopped:
                self._deliver(job, outcome)
                del job, outcome  # or an idle driver would keep those weights
                self._jobs.popleft()
                self.progress.send()

    def _outcome(self, job: Job) -> Result | BackgroundError:
        context = f"The validation of step {job.step} failed"
        try:
            outcome = self._ask(job)
        except ChildFailed as failed:  # as it started
            outcome = failed.failure
            self._drop_child()
        except Exception as error:
            self._drop_child()
            if isinstance(error, BackgroundError):
                return BackgroundError(f"{context}. {error}")
            outcome = Failure.of(error)
        return outcome.error(context) if isinstance(outcome, Failure) else outcome

    def _ask(self, job: Job) -> Result | Failure:
        arrays = self._store.places(job.arrays)
        child, recorders = self._ready_child(), Active.recorders
        request = Request(
            job.moment, arrays, self.memory.of(job.members), job.settings, bool(recorders)
        )
        child.send(pickling.dumps(request))
        reply: Reply = child.receive()
        for recorder in recorders:
            recorder.absorb(LANE, reply.spans)
        if isinstance(reply.outcome, Failure):
            return reply.outcome
        result, self.memory.histories = reply.outcome
        self._tally.passes += 1
        self._tally.validating += reply.seconds
        self._tally.without_a_core += reply.without_a_core
        return result
