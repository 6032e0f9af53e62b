"""Rank 0's extra work in an exchange: scoring inputs in order, merging, and checking the count."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from evalkit.batches.transfer import move_array
from evalkit.distributed.audit import RankSummary, audit
from evalkit.distributed.mailbox import Mailbox
from evalkit.pool.history import History
from evalkit.pool.messages import Batch, Purpose
from evalkit.pool.partial_result import PartialResult, sendable
from evalkit.pool.peeking import PEEK_SHARE
from evalkit.pool.strategies.strategy import Strategy
from evalkit.workers import pickling

_SHORTEST_ROUND = 0.1  # seconds


class Outcome(NamedTuple):
    part: PartialResult
    steps: int = 0
    problem: str = ""
    someone_left: bool = False


class RankZero:
    """Runs on the thread of rank 0's exchange, a `step` at a time."""

    def __init__(
        self, box: Mailbox, in_order: Strategy | None, first_index: int, device: torch.device | None
    ) -> None:
        self.outcome: Outcome | None = None
        self.in_order_history: dict[str, History] = {}  # which no other rank needs
        self._box, self._in_order, self._device = box, in_order, device
        self._ranks = range(box.world_size)
        self._wanted = first_index
        self._finals: dict[int, bytes] = {}  # pickled, as merging uses a state up
        self._summaries: dict[int, RankSummary] = {}
        self._parts: dict[int, PartialResult] | None = None  # of the round that is open
        self._in_order_peek: list[PartialResult] = []
        self._round = self._asked = 0
        self._next_round_at = 0.0
        box.count("wanted", first_index)

    def step(self) -> bool:
        """Do what can be done now, and say whether there was anything."""
        left = self._box.departure(rank for rank in self._ranks[1:] if rank not in self._finals)
        self._collect_finals()
        if left is not None and left.rank not in self._finals:
            self._announce(Outcome(PartialResult(), problem=str(left), someone_left=True))
        elif len(self._finals) == len(self._ranks):
            self._announce(self._conclude())
        else:
            return self._score_next() | self._serve_peeks()
        return True

    def _collect_finals(self) -> None:
        if self._box.count("finished") > len(self._finals):
            for rank in self._ranks:
                if rank not in self._finals and self._box.has(f"final/{rank}"):
                    self._finals[rank] = self._box.take_bytes(f"final/{rank}")
                    self._summaries[rank] = pickling.loads(self._finals[rank])[1]

    def _score_next(self) -> bool:
        if self._in_order is None:
            return False
        if self._box.has(f"input/{self._wanted}"):
            self._feed(self._in_order, self._wanted)
        elif self._box.has(f"skipped/{self._wanted}"):
            self._box.discard(f"skipped/{self._wanted}")
        elif not (self._wanted % len(self._ranks) in self._finals and self._box.has("in turns")):
            return False  # else that rank has run out of batches, and the index stays empty
        self._wanted += 1
        self._box.count("wanted", 1)
        return True

    def _feed(self, in_order: Strategy, index: int) -> None:
        batch: Batch = self._box.take(f"input/{index}")
        if (device := self._device) is not None:
            batch = batch.with_arguments(batch.packed.map(lambda array: move_array(array, device)))
        in_order.submit(batch)

    def _serve_peeks(self) -> bool:
        box = self._box
        if self._parts is None:
            if (
                time.monotonic() < self._next_round_at
                or (asked := box.count("asked")) == self._asked
            ):
                return False
            self._asked, self._parts, self._round = asked, {}, box.count("round", 1)
            self._in_order_peek = []
            if self._in_order is not None:
                self._in_order.peek(self._in_order_peek.append)
        if box.count(f"parts/{self._round}") > len(self._parts):
            for rank in self._ranks:
                if rank not in self._parts and box.has(f"part/{self._round}/{rank}"):
                    self._parts[rank] = box.take(f"part/{self._round}/{rank}")
        waiting = any(rank not in self._parts and rank not in self._finals for rank in self._ranks)
        if waiting or (self._in_order is not None and not self._in_order_peek):
            return False
        began = time.perf_counter()
        parts = [self._parts.get(rank) or self._final(rank) for rank in self._ranks]
        slowest = max(part.cost for part in parts)
        whole = self._merged(parts, next(iter(self._in_order_peek), None), "peek")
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

    def _final(self, rank: int) -> PartialResult:
        return pickling.loads(self._finals[rank])[0]

    def _merged(
        self, parts: list[PartialResult], in_order: PartialResult | None, purpose: Purpose
    ) -> PartialResult:
        if in_order is not None:  # its batches have been counted by the ranks that sent them
            parts.append(replace(in_order, samples=0, batches=0, cost=0.0, history={}))
        whole = PartialResult.merged(parts, purpose).finished(purpose)
        whole.merged_history, whole.interim = map(sendable, (whole.merged_history, whole.interim))
        return whole

    def _conclude(self) -> Outcome:
        summaries = [self._summaries[rank] for rank in self._ranks]
        steps = max(summary.steps for summary in summaries)
        if problem := audit(summaries):
            return Outcome(PartialResult(), steps, problem)
        in_order = None
        if self._in_order is not None:
            indices = (index for summary in summaries for index in summary.indices)
            for index in sorted(index for index in indices if index >= self._wanted):
                self._feed(self._in_order, index)
            in_order = self._in_order.collect("compute")
            self.in_order_history = in_order.history
        return Outcome(
            self._merged([self._final(r) for r in self._ranks], in_order, "compute"), steps
        )

    def _announce(self, outcome: Outcome) -> None:
        self._box.put("result", outcome)
        self.outcome = outcome

    def wait_for_readers(self, stopping: Callable[[], bool]) -> None:
        """Stay until the others have read the result, as the store may live in this process."""
        box = self._box
        for _ in box.polling():
            if box.count("read") == len(self._ranks) - 1:
                break
            if stopping() or (self.outcome and self.outcome.someone_left):
                return
        for number in range(self._round - 2, self._round + 1):
            self._forget_round(number)
        box.discard("result", *(f"part/{self._round}/{rank}" for rank in self._ranks))
        box.forget_counts("wanted", "finished", "asked", "round", "read", "left", "in turns")
