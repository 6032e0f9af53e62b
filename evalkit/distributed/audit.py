"""The check, at the end, that each batch was scored exactly once."""

import math
import weakref
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar

from evalkit.base.errors import BackgroundError
from evalkit.base.interrupts import Lock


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
class Statement:
    """What one rank has scored."""

    places: "array[int]" = field(default_factory=lambda: array("q"))
    given: bool = False  # the places came from index=
    steps: int = 0
    passes: list[Pass] = field(default_factory=list)
    preloaded: dict[str, float] = field(default_factory=dict)  # see `contract.preloaded`


def audit(statements: list[Statement]) -> str:
    """What is wrong, or nothing."""
    for statement in statements:
        for problem in filter(None, (it.problem for it in statement.passes)):
            return problem
        for name, amount in statement.preloaded.items():
            if not math.isclose(amount, statements[0].preloaded.get(name, 0.0), rel_tol=1e-4):
                return (
                    f"The metric {name!r} keeps data through reset(), and the ranks have loaded "
                    "different data into it. Load all of that data on every rank."
                )
    times = Counter(place for statement in statements for place in statement.places)
    if twice := sorted(place for place, count in times.items() if count > 1):
        return f"{_batches(twice)} scored more than once. Give each index= to one rank only."
    if any(statement.given for statement in statements):
        beyond = max(times, default=-1) + 1
        if beyond > len(times):
            missing = [place for place in range(min(beyond, len(times) + 9)) if place not in times]
            return f"{_batches(missing)} never scored. index= must count from 0 without gaps."
    if any(it.total is None for statement in statements for it in statement.passes):
        return ""  # a stream that was left early has no known end
    totals = max(([it.total or 0 for it in statement.passes] for statement in statements), key=sum)
    if any(totals) and not _some_add_up(totals, len(times)):
        counts = ", ".join(str(len(statement.places)) for statement in statements[:16])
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


def _batches(places: list[int]) -> str:
    listed = ", ".join(map(str, places[:8])) + (", ..." if len(places) > 8 else "")
    return f"Batch {listed} was" if len(places) == 1 else f"Batches {listed} were"
