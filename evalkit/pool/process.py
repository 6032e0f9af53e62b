"""Metrics run in worker processes, fed through shared memory. `service.py` is their side."""

import contextlib
import os
import sys
import threading
import warnings
from typing import IO, Any, cast

from evalkit.base.errors import BackgroundError, EvalkitWarning
from evalkit.base.interrupts import Lock
from evalkit.pool import service
from evalkit.pool.backend import Options
from evalkit.pool.background import Background
from evalkit.pool.backlog import Job, Task
from evalkit.pool.crew import Crew
from evalkit.pool.roster import Roster
from evalkit.pool.scorer import Batch, Partial, Purpose
from evalkit.timing.phases import Wait
from evalkit.timing.recorder import Active, active_tracer
from evalkit.workers import shipping
from evalkit.workers.arena import Arena
from evalkit.workers.descriptors import nameless_file, require_descriptors
from evalkit.workers.packing import copy_array
from evalkit.workers.process import Child, ChildFailed
from evalkit.workers.threads import threads_each
from evalkit.workers.transfer import off_host


class Processes(Background):
    def __init__(self, roster: Roster, options: Options) -> None:
        self._shipments: dict[tuple[str, ...], shipping.Shipment] = {}  # kept for a restart
        self._resources = contextlib.ExitStack()
        self._arena: Arena | None = None
        self._shortage: OSError | None = None
        self._warned = False
        super().__init__(roster, options)

    def _hire(self, crew: Crew) -> None:
        with Wait.start:
            for roster in self._rosters:
                if tuple(roster.templates) not in self._shipments:
                    self._shipments[tuple(roster.templates)] = roster.shipment()
            require_descriptors(3, "the workers")
            board = self._resources.enter_context(nameless_file())
            descriptors = [board.fileno()]
            try:  # twice the bound, for the gaps between blocks; untouched pages cost nothing
                self._arena = Arena(2 * self._options.max_bytes + (1 << 20))
                self._resources.callback(self._arena.close)
                descriptors.append(self._arena.descriptor)
            except OSError as error:
                self._shortage = error
            for slot, roster in enumerate(self._rosters):
                child = Child(
                    f"{self._options.lane} {slot}",
                    service.serve,
                    self._shipments[tuple(roster.templates)],
                    crew.relay,
                    threads=threads_each(self.workers),
                    descriptors=descriptors,
                )
                crew.hire(_Worker(child, slot, board, self._options.on_batch is not None))

    def _release(self) -> None:
        self._arena = None
        self._resources.close()

    def _job(self, batch: Batch, nbytes: int) -> Job:
        if not off_host(batch.packed) and (job := self._shared(batch, nbytes)):
            return job
        job = super()._job(batch, nbytes)
        if off_host(batch.packed):
            self._share_later(job)
        return job

    def _shared(self, batch: Batch, nbytes: int) -> Job | None:
        """A job whose arrays are in the arena. Without room there, they go through the socket."""
        arena = self._arena
        try:
            stored = arena.put(batch.packed) if arena is not None else None
        except OSError as error:
            stored, self._shortage = None, error
        if arena is None or stored is None:
            return None
        shared = batch._replace(packed=stored[0].map(copy_array))  # what the arena does not take
        return Job(batch.place, nbytes, lambda: shared, lambda: arena.free(stored[1]))

    def _share_later(self, job: Job) -> None:
        """Have the first driver to need it wait for the device, and move it into the arena."""
        lock, source, tried = Lock(), job.load, False

        def load() -> Batch:
            nonlocal source, tried
            with lock:
                if not tried and (shared := self._shared(source(), job.nbytes)):
                    source, job.release = shared.load, shared.release
                tried = True
            return source()

        job.load = load

    def attend(self) -> None:
        if self._shortage is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"There is not enough shared memory ({self._shortage}), so batches go to the "
                "workers by a slower route. The score is the same. Lowering max_bytes may help.",
                EvalkitWarning,
                stacklevel=3,
            )
        super().attend()


class _Worker:
    def __init__(self, child: Child, slot: int, board: IO[bytes], wants_values: bool) -> None:
        self.name = child.name
        self._child, self._slot, self._board, self._wants_values = child, slot, board, wants_values

    def begin(self) -> None:
        self._child.greet()
        self._ask(service.Hello(self._slot, self._wants_values))

    def score(self, tasks: list[Task]) -> None:
        jobs = [cast(Job, task.work) for task in tasks]
        work = [(t.names, job.load(), job.tasks == 1) for t, job in zip(tasks, jobs, strict=True)]
        for job, (values, kept) in zip(jobs, self._ask(work), strict=True):
            job.values |= values
            job.kept = job.kept or kept

    def report(self, purpose: Purpose | None) -> Partial:
        return self._ask(purpose)

    def _ask(self, work: Any) -> Any:
        recorders, tracer = Active.recorders, active_tracer()
        request = (work, bool(recorders), tracer.places if tracer else ())
        self._child.send(shipping.ship(request, "A batch").data)
        try:
            result, error, spans, lines = self._child.receive()
        except ChildFailed as failed:
            raise failed.failure.error(f"{self.name} failed") from failed.failure.original()
        except BackgroundError as death:
            place = self._place()
            where = "" if place is None else f"It was on batch {place}. "
            raise BackgroundError(f"{death}\n{where}Call reset() to start new workers.") from None
        for recorder in recorders:
            recorder.absorb(self.name, spans)
        if tracer is not None:
            tracer.absorb(lines)
        if error is not None:
            raise BackgroundError(error[0]) from error[1].original()
        return result

    def _place(self) -> int | None:
        if sys.platform != "win32":
            with contextlib.suppress(OSError, ValueError):
                data = os.pread(self._board.fileno(), service.SLOT, self._slot * service.SLOT)
                return int(data) if data.strip(b"\0 ") else None
        return None

    def whereabouts(self, driver: threading.Thread) -> tuple[int | None, str]:
        place = self._place()
        return place, "" if place is None else self._child.stack()

    def interrupt(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.close()
