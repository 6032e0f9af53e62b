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

from evalkit.base.errors import BackgroundError, EvalkitWarning
from evalkit.base.system.interrupts import uninterrupted
from evalkit.distributed.audit import RankSummary
from evalkit.distributed.mailbox import Mailbox, PeerLeft
from evalkit.pool.history import History
from evalkit.pool.messages import Batch
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.ranks.rank_zero import Outcome, RankZero
from evalkit.pool.strategies.strategy import Deliver, Options, Strategy
from evalkit.timing.phases import HAND_OVER, Wait
from evalkit.workers.failure import describe
from evalkit.workers.threads import Signal, join_all


class Exchange:
    def __init__(
        self, box: Mailbox, local: Strategy, rank_zero: RankZero | None, options: Options
    ) -> None:
        self.stopping = self.has_posted = False
        self._box, self._local, self._rank_zero = box, local, rank_zero
        self._budget = options.max_bytes // box.world_size
        self._patience = 60.0 if options.stall_after is None else options.stall_after
        self._given_up_on = -1
        self._unread: deque[tuple[int, int]] = deque()  # index and size of the inputs we have sent
        self._unread_bytes = 0
        self._result: Outcome | BaseException | None = None
        self._deliver_peek: Deliver | None = None
        self._own_peek: list[PartialResult] | None = None  # empty until the workers have answered
        self._round = 0
        self._asking = self._answered = self._finished = False
        self._wake, self._done = Signal(), Signal()
        self._thread = threading.Thread(target=self._run, name="exchange", daemon=True)

    # The calling thread's side.

    def start(self) -> None:
        if self._thread.ident is None:
            with uninterrupted():
                self._thread.start()

    @uninterrupted()
    def stop(self) -> None:
        self.stopping = True
        self._wake.send()
        join_all([self._thread], 5.0)

    def send(self, batch: Batch, given: bool, poll: Callable[[], None]) -> None:
        """Post a batch for rank 0 to score, once it has read enough of our earlier ones."""
        nbytes = batch.packed.nbytes
        # Indices go round the ranks, so rank 0 may skip those of a finished rank.
        if not given and not self._unread:
            self._box.count("in turns", 1)
        if not self._has_room(nbytes, given):
            with Wait.full:
                self._wait_for_room(nbytes, given, poll)
        with HAND_OVER:
            self._box.put(f"input/{batch.number}", batch)
            self._unread.append((batch.number, nbytes))
            self._unread_bytes += nbytes
            self._wake.send()

    def skip(self, index: int) -> None:
        """Tell rank 0 not to wait for a batch."""
        self._box.put(f"skipped/{index}", True)

    def _wait_for_room(self, nbytes: int, given: bool, poll: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._patience
        for _ in self._box.polling():
            poll()
            if self._result is not None:
                self.result()
            if time.monotonic() > deadline:
                # The rank that is due may have no more batches, and wait for us in a collective.
                wanted = self._box.count("wanted")
                if not self._box.has(f"input/{wanted}"):
                    self._given_up_on = wanted
                    warnings.warn(
                        f"Rank {wanted % self._box.world_size} has neither sent batch {wanted} nor "
                        "called compute(), so queued batches may now take more than max_bytes. "
                        "Call compute() before any collective that follows the loop.",
                        EvalkitWarning,
                        stacklevel=7,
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
        # Indices given by hand may come in any order: the batch that rank 0 lacks may be our next.
        return (given or wanted == self._given_up_on) and not self._box.has(f"input/{wanted}")

    def peek(self, deliver: Deliver) -> None:
        self._deliver_peek, self._asking = deliver, True

    def post_final(self, part: PartialResult, summary: RankSummary) -> None:
        if not self._finished:
            self.has_posted = True
            self._box.put(f"final/{self._box.rank}", (part, summary))
            self._box.count("finished", 1)
            self._finished = True
            self._wake.send()

    def wait(self, timeout: float) -> bool:
        """Whether there is a result."""
        if self._result is None:
            self._done.wait(timeout)
        return self._result is not None

    @property
    def in_order_history(self) -> dict[str, History]:
        return self._rank_zero.in_order_history if self._rank_zero else {}

    def result(self) -> Outcome:
        if isinstance(self._result, BaseException):
            raise self._result
        assert self._result is not None
        return self._result

    # Its own thread.

    def _run(self) -> None:
        try:
            pauses = self._box.pauses()
            while not self.stopping:
                busy = self._rank_zero is not None and self._rank_zero.step()
                if (outcome := self._read_outcome()) is not None:
                    self._conclude(outcome)
                    return
                busy |= not self._finished and self._take_part_in_peeks()
                if busy or self._wake.wait(next(pauses)):
                    pauses = self._box.pauses()
        except BaseException as error:
            if not isinstance(error, PeerLeft):
                self._box.leave(describe(error))
            self._result = error
        finally:
            self._done.send()

    def _read_outcome(self) -> Outcome | None:
        if self._rank_zero is not None:
            return self._rank_zero.outcome
        left = self._box.departure([0])  # asked first: rank 0 posts the result before it leaves
        if self._box.has("result"):
            return self._box.get("result")
        if left is not None:
            raise left
        return None

    def _conclude(self, outcome: Outcome) -> None:
        if self._rank_zero is None:
            self._box.count("read", 1)
        elif not outcome.problem or self.has_posted:
            self._rank_zero.wait_for_readers(lambda: self.stopping)
        if outcome.problem:
            self._result = (PeerLeft if outcome.someone_left else BackgroundError)(outcome.problem)
            return
        if self._deliver_peek is not None:
            self._deliver_peek(outcome.part)
        self._result = outcome

    def _take_part_in_peeks(self) -> bool:
        box = self._box
        if self._asking:
            self._asking = False
            box.count("asked", 1)
        if self._own_peek is not None:
            if not self._own_peek:
                return False
            box.put(f"part/{self._round}/{box.rank}", self._own_peek[0])
            box.count(f"parts/{self._round}", 1)
            self._own_peek, self._answered = None, True
        elif self._answered:
            if not box.has(f"running/{self._round}"):
                return False
            self._answered = False
            deliver, self._deliver_peek = self._deliver_peek, None
            if deliver is not None:
                deliver(box.get(f"running/{self._round}"))
        elif box.count("round") > self._round:
            self._round += 1
            self._own_peek = []
            self._local.peek(self._own_peek.append)
        else:
            return False
        return True
