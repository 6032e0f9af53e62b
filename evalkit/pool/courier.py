"""Each rank's side of an exchange. Nothing here is a collective, so no rank can freeze another.

any rank    counts up "asked"           when it peeks
rank 0      counts up "round"           as often as the cost allows
each rank   posts "part/ROUND/RANK"     or, once it is in compute(), "final/RANK"
rank 0      posts "running/ROUND"       or, when every rank is in compute(), "result"
"""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from evalkit.base.errors import BackgroundError, EvalkitWarning
from evalkit.base.interrupts import uninterrupted
from evalkit.distributed.audit import Statement
from evalkit.distributed.mailbox import Mailbox, PeerLeft
from evalkit.pool.backend import Backend, Options
from evalkit.pool.leader import Leader, Outcome
from evalkit.pool.scorer import Batch, Partial
from evalkit.timing.phases import HAND_OVER, Wait
from evalkit.workers.failure import describe
from evalkit.workers.threads import join_all


class Courier:
    def __init__(
        self, box: Mailbox, local: Backend, leader: Leader | None, options: Options
    ) -> None:
        self.stopping = threading.Event()
        self.steps = 0  # the most that any rank took; known once there is a result
        self._box, self._local, self._leader = box, local, leader
        self._budget = options.max_bytes // box.world_size
        self._patience = 60.0 if options.stall_after is None else options.stall_after
        self._given_up_on = -1
        self._unread: deque[tuple[int, int]] = deque()  # place and size of the inputs we have sent
        self._unread_bytes = 0
        self._result: Future[Partial] = Future()
        self._peek: Future[Partial] | None = None
        self._part: Future[Partial] | None = None
        self._round = 0
        self._asking = self._answered = self._finished = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="exchange", daemon=True)
        self._thread.start()

    # The calling thread's side.

    def send(self, batch: Batch, given: bool, attend: Callable[[], None]) -> None:
        """Post a batch for rank 0 to replay, once it has read enough of our earlier ones."""
        nbytes = batch.packed.nbytes
        if not given and not self._unread:  # so a rank that has finished leaves its places empty
            self._box.count("in turns", 1)
        if not self._has_room(nbytes, given):
            with Wait.full:
                self._wait_for_room(nbytes, given, attend)
        with HAND_OVER, uninterrupted():
            self._box.put(f"input/{batch.place}", batch)
            self._unread.append((batch.place, nbytes))
            self._unread_bytes += nbytes
            self._wake.set()

    def skip(self, place: int) -> None:
        """Tell rank 0 not to wait for a batch."""
        self._box.put(f"input/{place}", None)

    def _wait_for_room(self, nbytes: int, given: bool, attend: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._patience
        for _ in self._box.polling():
            attend()
            with uninterrupted():
                if self._result.done():
                    self._result.result()
            if time.monotonic() > deadline:
                # The rank that is due may have no more batches, and wait for us in a collective.
                wanted = self._box.count("wanted")
                if not self._box.has(f"input/{wanted}"):
                    self._given_up_on = wanted
                    warnings.warn(
                        f"Rank {wanted % self._box.world_size} has neither sent batch {wanted} nor "
                        "called compute(), so later batches now wait beyond max_bytes. Call "
                        "compute() before any collective that follows the loop.",
                        EvalkitWarning,
                        stacklevel=5,
                    )
            if self._has_room(nbytes, given):
                return

    def _has_room(self, nbytes: int, given: bool) -> bool:
        if self._unread_bytes + nbytes <= self._budget:
            return True
        wanted = self._box.count("wanted")
        while self._unread and self._unread[0][0] < wanted:
            self._unread_bytes -= self._unread.popleft()[1]
        if not self._unread or self._unread_bytes + nbytes <= self._budget:
            return True
        # Places given by hand may come in any order: the batch that rank 0 lacks may be our next.
        return (given or wanted == self._given_up_on) and not self._box.has(f"input/{wanted}")

    def ask(self) -> "Future[Partial]":
        self._peek, self._asking = Future(), True
        return self._peek

    @uninterrupted()
    def finish(self, part: Partial, statement: Statement) -> "Future[Partial]":
        if not self._finished:
            with Wait.ranks:
                self._box.put(f"final/{self._box.rank}", (part, statement))
                self._box.count("finished", 1)
            self._finished = True
            self._wake.set()
        return self._result

    def stop(self) -> None:
        self.stopping.set()
        self._wake.set()
        join_all([self._thread], 5.0)

    # Its own thread.

    def _run(self) -> None:
        try:
            pauses = self._box.pauses()
            while not self.stopping.is_set():
                self._wake.clear()
                busy = self._leader is not None and self._leader.step()
                if self._read_result():
                    return
                busy |= not self._finished and self._take_part_in_peeks()
                if busy or self._wake.wait(next(pauses)):
                    pauses = self._box.pauses()
        except BaseException as error:
            if not isinstance(error, PeerLeft):
                self._box.leave(describe(error))
            self._result.set_exception(error)

    def _read_result(self) -> bool:
        box = self._box
        # Asked first, since rank 0 posts the result before it leaves.
        left = box.absentee([0]) if box.rank else None
        if self._leader is not None:
            outcome = self._leader.outcome
        else:
            outcome = box.get("result") if box.has("result") else None
        if outcome is None:
            if left is not None:
                raise left
            return False
        self._conclude(outcome)
        return True

    def _conclude(self, outcome: Outcome) -> None:
        if self._leader is None:
            self._box.count("read", 1)
        elif not outcome.problem or self._finished:
            self._leader.see_off(self.stopping)
        self.steps = outcome.steps
        if outcome.problem:
            kind = PeerLeft if outcome.someone_left else BackgroundError
            self._result.set_exception(kind(outcome.problem))
            return
        if self._peek is not None:
            self._peek.set_result(outcome.part)
        self._result.set_result(outcome.part)

    def _take_part_in_peeks(self) -> bool:
        box = self._box
        if self._asking:
            self._asking = False
            box.count("asked", 1)
        if self._part is not None:
            if not self._part.done():
                return False
            box.put(f"part/{self._round}/{box.rank}", self._part.result())
            box.count(f"parts/{self._round}", 1)
            self._part, self._answered = None, True
        elif self._answered:
            if not box.has(f"running/{self._round}"):
                return False
            self._answered = False
            if self._peek is not None:
                peek, self._peek = self._peek, None
                peek.set_result(box.get(f"running/{self._round}"))
        elif box.count("round") > self._round:
            self._round += 1
            self._part = self._local.gather("peek")
        else:
            return False
        return True
