"""What the thread and process strategies share: a crew, replaced whenever it has failed."""

import contextlib
from abc import ABC, abstractmethod
from concurrent.futures import Future

from evalkit.base.errors import BackgroundError
from evalkit.base.interrupts import interruptible, uninterrupted
from evalkit.base.machine import default_workers, usable_cores
from evalkit.pool.backend import Options
from evalkit.pool.backlog import Backlog, Job
from evalkit.pool.crew import Crew
from evalkit.pool.roster import Roster
from evalkit.pool.scorer import Batch, Partial, Purpose
from evalkit.timing.phases import HAND_OVER, Wait
from evalkit.workers.threads import GRACE
from evalkit.workers.transfer import off_host, snapshot_to_host

_JOB_BYTES = 1024  # what a batch costs beyond its arrays, so that tiny ones are bounded too


class Background(ABC):
    def __init__(self, roster: Roster, options: Options) -> None:
        self._options = options
        self.workers = options.workers or default_workers(usable_cores())
        if not roster.spread:
            self.workers = min(self.workers, len(roster.replayed))
        self._spread = roster.spread
        self._owned = [roster.replayed[slot :: self.workers] for slot in range(self.workers)]
        self._rosters = [roster.only((*self._spread, *owned)) for owned in self._owned]
        self._start()

    @abstractmethod
    def _hire(self, crew: Crew) -> None:
        """Add a worker for each roster."""

    def _job(self, batch: Batch, nbytes: int) -> Job:
        """Snapshot the batch."""
        packed, ready = snapshot_to_host(batch.packed)
        snapshot = batch._replace(packed=packed)

        def load() -> Batch:
            ready()
            return snapshot

        return Job(batch.place, nbytes, load, pinned=bool(off_host(batch.packed)))

    def _release(self) -> None:  # noqa: B027
        """Free what `_hire` made besides the workers."""

    def _start(self) -> None:
        self._crew = Crew(Backlog(self._spread, self._owned), self._options)
        try:
            self._hire(self._crew)
            with Wait.start:
                self._crew.wait_until(self._crew.is_idle)
        except BaseException:
            self._stop(GRACE)
            raise

    def _stop(self, grace: float) -> bool:
        try:
            with Wait.stop:
                return self._crew.close(grace)
        finally:
            self._release()

    @property
    def failure(self) -> BaseException | None:
        return self._crew.failure

    def submit(self, batch: Batch) -> None:
        crew, nbytes = self._crew, batch.packed.nbytes + _JOB_BYTES
        if not crew.has_room(nbytes):  # before the copy, which would itself break the bound
            with Wait.full:
                crew.wait_until(lambda: crew.has_room(nbytes))
        with HAND_OVER:
            crew.submit(self._job(batch, nbytes), batch.samples)

    def gather(self, purpose: Purpose) -> "Future[Partial]":
        return self._crew.gather(purpose)

    def wait(self, future: "Future[Partial]") -> Partial:
        with Wait.drain:
            self._crew.wait_until(future.done)
        return future.result()

    def attend(self) -> None:
        self._crew.attend()

    @uninterrupted()
    def reset(self) -> None:
        self._crew.forget()
        with contextlib.suppress(BackgroundError), Wait.drain:
            if self._crew.wait_until(self._crew.is_idle, GRACE):
                self._crew.wait_until(self._crew.gather(None).done)
                return
        self._stop(GRACE)
        self._start()

    def close(self, timeout: float | None, reason: str = "") -> bool:
        finished = True
        try:
            if not reason and not self._crew.is_idle():
                with contextlib.suppress(BackgroundError), Wait.drain:  # it stays in `failure`
                    finished = self._crew.wait_until(self._crew.is_idle, timeout)
            elif not reason and self.failure is None:
                with interruptible():
                    self._crew.attend()
        finally:
            ended = self._stop(GRACE if finished else 0.25)
        return finished and ended
