"""The single numbers in a dict of scores, for progress bars, headings and loggers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from evalkit.base.text import shortened

Keys = tuple[str, ...]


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
    collects: bool = False  # its state has grown with the data


def singles(scores: Mapping[Any, Any], path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The scores that are one number each, also those in nested dicts, by their keys."""
    for key, value in scores.items():
        if isinstance(value := value.score if isinstance(value, Detailed) else value, Mapping):
            yield from singles(value, (*path, str(key)))
        elif isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,)):
            yield (*path, str(key)), value


def numbers(scores: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The same, with every key in the name."""
    return (("/".join(path), value) for path, value in singles(scores))


def name_of(path: Sequence[Any]) -> str:
    """The one name of a score, as in "labels/accuracy", and "dice" for "dice/dice"."""
    return "/".join(map(str, path[path[1:] == path[:1] :]))


def not_a_score(what: str, known: Iterable[str]) -> str:
    return f"{what} is not a score. Choose one of: {shortened(', '.join(known), 2000)}."


class Flat(dict[str, float]):
    """Single numbers by name. What is no real number is left out."""

    @classmethod
    def of(cls, scores: Mapping[Any, Any]) -> "Flat":
        flat = cls()
        for name, value in numbers(scores):
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                value = value.item() if hasattr(value, "item") else value
                flat[name_of(name.split("/"))] = value if isinstance(value, int) else float(value)
        return flat

    def __missing__(self, name: str) -> float:
        if (short := name_of(str(name).split("/"))) in self:
            return self[short]
        raise KeyError(not_a_score(repr(name), self))


def headline(scores: Mapping[str, Any], most: int = 3) -> str:
    """A few scores: the first of each metric, and then their others."""
    ranked = [
        (position, name_of(path), value)
        for key, own in scores.items()
        for position, (path, value) in enumerate(singles({key: own}))
        # Integers are counts, and are skipped unless they come first.
        if not position or not isinstance(value, int)
    ]
    shown = sorted(range(len(ranked)), key=lambda at: ranked[at][0])[:most]
    parts = [f"{ranked[at][1]}={float(ranked[at][2]):.4g}" for at in sorted(shown)]
    return ", ".join([*parts, "..."] if len(ranked) > most else parts)
