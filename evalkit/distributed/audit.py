"""The check, at the end, that each batch was scored exactly once."""

import math
import weakref
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar

from evalkit.base.errors import BackgroundError
from evalkit.base.system.interrupts import Lock


@dataclass(eq=False)
class Pass:
    """One rank's pass over a `shard`."""

    total: int | None = None  # batches for all ranks together, if known
    problem: str = ""
    spare: list[Any] = field(default_factory=list)  # a batch, while this rank has had none

    def raise_any_problem(self) -> None:
        if self.problem:
            raise BackgroundError(self.problem)


class PassLog:
    """The passes that gave batches while a pool's epoch was open.

    A model's output does not say which loader its batch came from, so every open log hears of
    every pass. The audit then asks only that some of those passes add up to what was scored.
    """

    _open: ClassVar["weakref.WeakSet[PassLog]"] = weakref.WeakSet()
    _lock = Lock()

    def __init__(self) -> None:
        self._passes: dict[Pass, None] = {}
        with self._lock:
            self._open.add(self)

    @classmethod
    def announce(cls, this: Pass) -> None:
        with cls._lock:
            for log in cls._open:
                log._passes[this] = None

    def passes(self) -> list[Pass]:
        with self._lock:
            return [Pass(it.total, it.problem) for it in self._passes]


@dataclass
class RankSummary:
    """What one rank has scored."""

    indices: "array[int]" = field(default_factory=lambda: array("q"))
    given: bool = False  # the indices came from index=
    steps: int = 0
    passes: list[Pass] = field(default_factory=list)
    preloaded: dict[str, float] = field(default_factory=dict)  # see `contract.preloaded`


def audit(summaries: list[RankSummary]) -> str:
    """What is wrong, or nothing."""
    for summary in summaries:
        for problem in filter(None, (it.problem for it in summary.passes)):
            return problem
        for name, amount in summary.preloaded.items():
            if not math.isclose(amount, summaries[0].preloaded.get(name, 0.0), rel_tol=1e-4):
                return (
                    f"The metric {name!r} keeps data through reset(), and the ranks have loaded "
                    "different data into it. Load all of that data on every rank."
                )
    times = Counter(index for summary in summaries for index in summary.indices)
    if twice := sorted(index for index, count in times.items() if count > 1):
        return f"{_batches(twice)} scored more than once. Give each index= to one rank only."
    if any(summary.given for summary in summaries):
        beyond = max(times, default=-1) + 1
        if beyond > len(times):
            missing = [index for index in range(min(beyond, len(times) + 9)) if index not in times]
            return f"{_batches(missing)} never scored. index= must count from 0 without gaps."
    if any(it.total is None for summary in summaries for it in summary.passes):
        return ""  # a stream that was left early has no known end
    totals = max(([it.total or 0 for it in summary.passes] for summary in summaries), key=sum)
    if any(totals) and not _some_add_up(totals, len(times)):
        counts = ", ".join(str(len(summary.indices)) for summary in summaries[:16])
        return (
            f"shard() dealt out {sum(totals)} batches, but {len(times)} were scored (by rank: "
            f"{counts}). Call update() exactly once for every batch."
        )
    return ""


def _some_add_up(totals: list[int], wanted: int) -> bool:
    sums = 1  # bit n is set if some of the totals add up to n
    for total in totals:
        sums |= sums << total
    return wanted > 0 and bool(sums >> wanted & 1)


def _batches(indices: list[int]) -> str:
    listed = ", ".join(map(str, indices[:8])) + (", ..." if len(indices) > 8 else "")
    return f"Batch {listed} was" if len(indices) == 1 else f"Batches {listed} were"
