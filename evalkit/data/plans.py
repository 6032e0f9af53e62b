"""A plan is the indices of a loader's batches. These are pure functions of one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Plan = list[list[Any]]


def indices_in(plan: Iterable[Iterable[Any]]) -> list[Any]:
    return [index for batch in plan for index in batch]


def chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[at : at + size]) for at in range(0, len(items), size)]


def resized(plan: Plan, size: int) -> Plan:
    return chunks(indices_in(plan), size)


def longest_first(plan: Plan, lengths: Iterable[Any]) -> Plan:
    """The batches keep their sizes. There is a length for each of the plan's indices, in order."""
    pairs = sorted(zip(indices_in(plan), lengths, strict=True), key=lambda it: it[1], reverse=True)
    order = (index for index, _ in pairs)
    return [list(itertools.islice(order, len(batch))) for batch in plan]


def shuffled_places(items: Sequence[Any], seed: int) -> list[int]:
    """A random order of the items, in which the order that they are given in plays no part."""
    keys = items if all(type(it) is int for it in items) else list(map(repr, items))
    order = np.argsort(np.array(keys), kind="stable")
    return order[np.random.RandomState(seed).permutation(len(items))].tolist()  # frozen by NumPy


def spread(items: Sequence[T], count: int) -> list[T]:
    """The middle one from each of `count` equal stretches, or all if there are no more."""
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]
