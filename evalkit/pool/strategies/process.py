"""Metrics run in worker processes, fed through shared memory."""

import contextlib
import os
import sys
import threading
import warnings
from typing import IO, Any

from evalkit.base.errors import BackgroundError, EvalkitWarning, background_error
from evalkit.base.system.file_descriptors import nameless_file, require_descriptors
from evalkit.base.system.interrupts import Lock
from evalkit.batches.arena import Arena
from evalkit.batches.packing import copy_array
from evalkit.batches.transfer import off_host
from evalkit.pool.messages import Batch, Message, Take
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.strategies.backlog import Job
from evalkit.pool.strategies.dispatcher import Dispatcher
from evalkit.pool.strategies.shelf import Parcel, Pickled, Shelf
from evalkit.pool.strategies.strategy import Options
from evalkit.pool.strategies.worker_process import SLOT, Envelope, Reply, Score, Setup, serve
from evalkit.timing.phases import Wait
from evalkit.timing.recorder import Active, active_tracer
from evalkit.workers import pickling
from evalkit.workers.processes import Child, ChildFailed
from evalkit.workers.threads import threads_each


class Processes(Dispatcher):
    name, position = "process", 2

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        super().__init__(metrics, options)
        self._arena: Arena | None = None
        self._shortage: OSError | None = None
        self._warned_of_shortage = False
        self._sent: list[Parcel] = []
        with Wait.start:
            self._first = [Pickled.of(own.templates) for own in self._metrics_of]

    def _take(self, message: Take) -> None:
        """A process has copies of closures and globals too, so only the pickles show a change."""
        pickles = [Pickled.of(own.templates) for own in self._metrics_of]
        sent, self._sent = self._sent, []  # until they are on their way
        parcels = self._shelf.parcels(pickles, is_idle=self.is_idle())
        news = parcels if parcels != sent or message.metrics else [None] * len(parcels)
        self._tell(message._replace(metrics=news))
        self._sent = parcels

    def _open_shared_files(self) -> None:
        require_descriptors(4, "the workers")
        self._progress_file = self._resources.enter_context(nameless_file())
        shelf = self._resources.enter_context(nameless_file())
        self._descriptors = [self._progress_file.fileno(), shelf.fileno()]
        self._shelf = Shelf(shelf)
        self._sent = self._shelf.parcels(self._first, is_idle=True)
        try:  # twice the bound, for the gaps between blocks; untouched pages cost nothing
            self._arena = Arena(2 * self.options.max_bytes + (1 << 20))
            self._resources.callback(self._arena.close)
            self._descriptors.append(self._arena.descriptor)
        except OSError as error:
            self._shortage = error

    def _new_worker(self, slot: int, name: str) -> "_Worker":
        if slot == 0:
            self._open_shared_files()
        child = Child(
            name,
            serve,
            pickling.Pickled(pickling.dumps(self._sent[slot]), self._first[slot].libraries),
            self._output,
            threads=threads_each(self.workers),
            descriptors=self._descriptors,
        )
        self._resources.callback(child.close)
        return _Worker(child, Setup(slot, self.options.on_batch is not None), self._progress_file)

    def _job(self, batch: Batch, nbytes: int) -> Job:
        on_host = batch.tiny_size or not off_host(batch.packed)
        if on_host and (job := self._shared(batch, nbytes)):
            return job
        job = super()._job(batch, nbytes)
        if not on_host:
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
        shared = batch.with_arguments(stored[0].map(copy_array))  # what the arena does not take
        return Job(batch.number, nbytes, lambda: shared, lambda: arena.free(stored[1]))

    def _share_later(self, job: Job) -> None:
        """Have the first driver to need it wait for the device, and move it into the arena."""
        lock, source, tried, nbytes = Lock(), job.load, False, job.nbytes
        moved: list[Job] = []  # not `job` itself, as a cycle would keep a dropped one's events

        def load() -> Batch:
            nonlocal source, tried
            with lock:
                if not tried and (shared := self._shared(source(), nbytes)):
                    source = shared.load
                    moved.append(shared)
                tried = True
            return source()

        job.load, job.release = load, lambda: moved.pop().release() if moved else None

    def poll(self) -> None:
        if self._shortage is not None and not self._warned_of_shortage:
            self._warned_of_shortage = True
            warnings.warn(
                f"There is not enough shared memory ({self._shortage}), so batches go to the "
                "workers by a slower route. The score is the same. Lowering max_bytes may help.",
                EvalkitWarning,
                stacklevel=5,
            )
        super().poll()


class _Worker:
    def __init__(self, child: Child, setup: Setup, progress: IO[bytes]) -> None:
        self.name = child.name
        self._child, self._setup, self._progress = child, setup, progress

    def begin(self) -> None:
        self._child.send_setup()
        self._ask(self._setup)

    def score(self, names: tuple[str, ...], jobs: list[Job]) -> None:
        message = Score(names, [job.load() for job in jobs], only_reader=jobs[0].readers == 1)
        for job, (values, kept) in zip(jobs, self._ask(message), strict=True):
            job.values |= values
            job.kept = job.kept or kept

    def answer(self, message: Message) -> PartialResult:
        return self._ask(message)

    def _ask(self, message: Setup | Score | Message) -> Any:
        recorders, tracer = Active.recorders, active_tracer()
        envelope = Envelope(message, bool(recorders), tracer.locations if tracer else ())
        self._child.send(pickling.for_child(envelope, "A batch", patches=False).data)
        try:
            reply: Reply = self._child.receive()
        except ChildFailed as failed:
            raise failed.failure.error(f"{self.name} failed") from failed.failure.original()
        except BackgroundError as death:
            index = self._current()
            where = "" if index is None else f"It was on batch {index}. "
            raise BackgroundError(f"{death}\n{where}Call reset() to start new workers.") from None
        for recorder in recorders:
            recorder.absorb(self.name, reply.spans)
        if tracer is not None:
            tracer.absorb(reply.lines)
        if reply.error is not None:
            raise background_error(reply.error[0], reply.error[1].original())
        return reply.value

    def _current(self) -> int | None:
        if sys.platform != "win32":
            with contextlib.suppress(OSError, ValueError):
                data = os.pread(self._progress.fileno(), SLOT, self._setup.slot * SLOT)
                return int(data) if data.strip(b"\0 ") else None
        return None

    def position(self, driver: threading.Thread) -> tuple[int | None, str]:
        index = self._current()
        return index, "" if index is None else self._child.stack()

    def interrupt(self) -> None:
        self._child.kill()
