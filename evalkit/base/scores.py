"""The single numbers in a dict of scores, for progress bars, headings and loggers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple


class LeftOut(NamedTuple):
    """A score without each block of samples."""

    without: dict[int, dict[Any, float]]  # by block, the numbers in the score by their paths
    trusted: frozenset[Any]  # the paths of those that all blocks together give again
    # The batches whose samples stayed together. None if all did, in blocks of neighbours.
    unsplit: frozenset[int] | None = None


@dataclass(frozen=True)
class Detailed:
    """A metric's score, on its way out of a pool with what intervals and cases are made from."""

    score: Any
    rows: dict[int, Any]  # by batch
    left_out: LeftOut | None


def numbers(scores: Mapping[Any, Any], joiner: str) -> Iterator[tuple[str, Any]]:
    """The scores that are one number each, also those in nested dicts, by their joined keys."""
    for key, value in scores.items():
        if isinstance(value := value.score if isinstance(value, Detailed) else value, Mapping):
            yield from ((f"{key}{joiner}{name}", it) for name, it in numbers(value, joiner))
        elif isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,)):
            yield str(key), value


def headline(scores: Mapping[str, Any], most: int = 3) -> str:
    """A few scores: the first of each metric, and then their others."""
    ranked = [
        (position, name.removeprefix(f"{key}.") if name == f"{key}.{key}" else name, value)
        for key, own in scores.items()
        for position, (name, value) in enumerate(numbers({key: own}, "."))
        # Integers are counts, and are skipped unless they come first.
        if not position or not isinstance(value, int)
    ]
    shown = sorted(range(len(ranked)), key=lambda at: ranked[at][0])[:most]
    parts = [f"{ranked[at][1]}={float(ranked[at][2]):.4g}" for at in sorted(shown)]
    return ", ".join([*parts, "..."] if len(ranked) > most else parts)
