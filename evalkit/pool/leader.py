"""Rank 0's extra duties in an exchange: replaying inputs, merging states and checking the count."""

import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

import torch

from evalkit.distributed.audit import Statement, audit
from evalkit.distributed.mailbox import Mailbox
from evalkit.pool.backend import Backend
from evalkit.pool.peeking import PEEK_SHARE
from evalkit.pool.scorer import Partial, Purpose
from evalkit.workers import shipping
from evalkit.workers.transfer import move_array

_SHORTEST_ROUND = 0.1  # seconds


class Outcome(NamedTuple):
    part: Partial
    steps: int = 0
    problem: str = ""
    someone_left: bool = False


class Leader:
    """Runs on rank 0's courier thread, a `step` at a time."""

    def __init__(
        self, box: Mailbox, owner: Backend | None, first_place: int, device: torch.device | None
    ) -> None:
        self.outcome: Outcome | None = None
        self._box, self._owner, self._device = box, owner, device
        self._ranks = range(box.world_size)
        self._wanted = first_place
        self._finals: dict[int, bytes] = {}  # pickled, as merging uses a state up
        self._statements: dict[int, Statement] = {}
        self._parts: dict[int, Partial] | None = None  # of the round that is open
        self._owned: Future[Partial] | None = None
        self._round = self._asked = 0
        self._next_round_at = 0.0
        box.count("wanted", first_place)

    def step(self) -> bool:
        """Do what can be done now, and say whether there was anything."""
        left = self._box.absentee(rank for rank in self._ranks[1:] if rank not in self._finals)
        self._collect_finals()
        if left is not None and left.rank not in self._finals:
            self._announce(Outcome(Partial(), problem=str(left), someone_left=True))
        elif len(self._finals) == len(self._ranks):
            self._announce(self._conclude())
        else:
            return self._replay() | self._serve_peeks()
        return True

    def _collect_finals(self) -> None:
        if self._box.count("finished") > len(self._finals):
            for rank in self._ranks:
                if rank not in self._finals and self._box.has(f"final/{rank}"):
                    self._finals[rank] = self._box.take_bytes(f"final/{rank}")
                    self._statements[rank] = shipping.loads(self._finals[rank])[1]

    def _replay(self) -> bool:
        if self._owner is None:
            return False
        if self._box.has(f"input/{self._wanted}"):
            self._feed(self._owner, self._wanted)
        elif not (self._wanted % len(self._ranks) in self._finals and self._box.has("in turns")):
            return False  # else that rank has run out of batches, and the place stays empty
        self._wanted += 1
        self._box.count("wanted", 1)
        return True

    def _feed(self, owner: Backend, place: int) -> None:
        batch = self._box.take(f"input/{place}")
        if batch is None:  # it was skipped
            return
        if (device := self._device) is not None:
            batch = batch._replace(packed=batch.packed.map(lambda array: move_array(array, device)))
        owner.submit(batch)

    def _serve_peeks(self) -> bool:
        box = self._box
        if self._parts is None:
            if (
                time.monotonic() < self._next_round_at
                or (asked := box.count("asked")) == self._asked
            ):
                return False
            self._asked, self._parts, self._round = asked, {}, box.count("round", 1)
            self._owned = self._owner.gather("peek") if self._owner else None
        if box.count(f"parts/{self._round}") > len(self._parts):
            for rank in self._ranks:
                if rank not in self._parts and box.has(f"part/{self._round}/{rank}"):
                    self._parts[rank] = box.take(f"part/{self._round}/{rank}")
        waiting = any(rank not in self._parts and rank not in self._finals for rank in self._ranks)
        if waiting or (self._owned is not None and not self._owned.done()):
            return False
        began = time.perf_counter()
        parts = [self._parts.get(rank) or self._final(rank) for rank in self._ranks]
        slowest = max(part.cost for part in parts)
        whole = self._merged(parts, self._owned.result() if self._owned else None, "peek")
        whole.cost = 0.0  # the pace is set here, for all ranks
        box.put(f"running/{self._round}", whole)
        self._forget_round(self._round - 2)  # the one before this may still be being read
        cost = slowest + time.perf_counter() - began
        self._parts = None
        self._next_round_at = time.monotonic() + max(_SHORTEST_ROUND, cost / PEEK_SHARE)
        return True

    def _forget_round(self, number: int) -> None:
        self._box.discard(f"running/{number}")
        self._box.forget_counts(f"parts/{number}")

    def _final(self, rank: int) -> Partial:
        return shipping.loads(self._finals[rank])[0]

    def _merged(self, parts: list[Partial], owned: Partial | None, purpose: Purpose) -> Partial:
        if owned is not None:  # its batches have been counted by the ranks that sent them
            parts.append(Partial(owned.states, owned.scores, owned.failures))
        return Partial.merged(parts, purpose).finished(purpose)

    def _conclude(self) -> Outcome:
        statements = [self._statements[rank] for rank in self._ranks]
        steps = max(statement.steps for statement in statements)
        if problem := audit(statements):
            return Outcome(Partial(), steps, problem)
        owned = None
        if self._owner is not None:
            places = (place for statement in statements for place in statement.places)
            for place in sorted(place for place in places if place >= self._wanted):
                self._feed(self._owner, place)
            owned = self._owner.wait(self._owner.gather("compute"))
        return Outcome(self._merged([self._final(r) for r in self._ranks], owned, "compute"), steps)

    def _announce(self, outcome: Outcome) -> None:
        self._box.put("result", outcome)
        self.outcome = outcome

    def see_off(self, stopping: threading.Event) -> None:
        """Stay until the others have read the result, as the store may live in this process."""
        box = self._box
        for _ in box.polling():
            if box.count("read") == len(self._ranks) - 1:
                break
            if stopping.is_set() or (self.outcome and self.outcome.someone_left):
                return
        for number in range(self._round - 2, self._round + 1):
            self._forget_round(number)
        box.discard("result", *(f"part/{self._round}/{rank}" for rank in self._ranks))
        box.forget_counts("wanted", "finished", "asked", "round", "read", "left", "in turns")
