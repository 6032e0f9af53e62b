"""The check, at the end, that each batch was scored exactly once."""

from array import array
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Pass:
    """One rank's pass over a `shard`."""

    share: int | None = None  # the batches dealt to this rank; None until a stream has ended
    total: int | None = None  # in the serial run; None if each rank has a source of its own
    fingerprint: int | None = None  # of a stream's first batch
    yielded: int = 0


@dataclass
class Statement:
    """What one rank has scored."""

    places: "array[int]" = field(default_factory=lambda: array("q"))
    given: bool = False  # the places came from index=
    steps: int = 0
    passes: list[Pass] = field(default_factory=list)


def audit(statements: list[Statement]) -> str:
    """What is wrong, or nothing."""
    times = Counter(place for statement in statements for place in statement.places)
    if twice := sorted(place for place, count in times.items() if count > 1):
        return f"{_batches(twice)} scored more than once. Give each index= to one rank only."
    if any(statement.given for statement in statements):
        beyond = max(times, default=-1) + 1
        if beyond > len(times):
            missing = [place for place in range(min(beyond, len(times) + 9)) if place not in times]
            return f"{_batches(missing)} never scored. index= must count from 0 without gaps."

    streams = {
        tuple((it.fingerprint, it.total) for it in statement.passes)
        for statement in statements
        if statement.passes and all(it.share is not None for it in statement.passes)
    }
    if len({stream[0] for stream in streams}) > 1:
        return (
            "The ranks did not see the same batches, so taking turns would not score each once. "
            "If the source deals its batches out to the ranks itself, pass presharded=True. "
            "Otherwise make it give every rank the same batches in the same order."
        )
    if any(it.share is None for statement in statements for it in statement.passes):
        return ""  # a stream that was left early has no known end
    dealt = max(sum(it.total or 0 for it in statement.passes) for statement in statements)
    if dealt and dealt != len(times):
        counts = ", ".join(str(len(statement.places)) for statement in statements[:16])
        return (
            f"shard() dealt out {dealt} batches, but {len(times)} were scored (by rank: {counts}). "
            "Call update() exactly once for every batch."
        )
    return ""


def _batches(places: list[int]) -> str:
    listed = ", ".join(map(str, places[:8])) + (", ..." if len(places) > 8 else "")
    return f"Batch {listed} was" if len(places) == 1 else f"Batches {listed} were"
