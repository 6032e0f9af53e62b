"""The one way to look inside a nested batch.

Mappings, tuples and lists are containers. Everything else is a leaf.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]  # the keys and indices that lead to a leaf

_DEEPEST = 16  # a container may hold itself


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for a leaf."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    return value.items() if isinstance(value, Mapping) else None


def leaves(
    value: Any, *, into_lists: bool = True, width: int | None = None, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path, from at most `width` items of each container.

    Without `into_lists`, a list is one leaf: a list of samples.
    """
    inside = children(value) if into_lists or not isinstance(value, list) else None
    if inside is None:
        yield path, value
    elif len(path) < _DEEPEST:
        for key, child in itertools.islice(inside, width):
            yield from leaves(child, into_lists=into_lists, width=width, path=(*path, key))


def with_leaves(like: Any, leaf_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A batch of the same types as `like`, with new leaves. A list is one leaf."""
    inside = None if isinstance(like, list) else children(like)
    if inside is None:
        return leaf_at(path)
    values = {key: with_leaves(child, leaf_at, (*path, key)) for key, child in inside}
    if isinstance(like, Mapping):
        mapping: Any = copy.copy(like)
        for key, value in values.items():
            mapping[key] = value
        return mapping
    return like._make(values.values()) if hasattr(like, "_make") else type(like)(values.values())
