"""How a built-in metric gives a value for each sample of a batch, when someone wants them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

Given = list[tuple[object, dict[str, Any]]]  # a metric, and its columns; "" is its only one

_given: ContextVar[Given | None] = ContextVar("given", default=None)


@contextlib.contextmanager
def collected() -> Iterator[Given]:
    given: Given = []
    token = _given.set(given)
    try:
        yield given
    finally:
        _given.reset(token)


def are_wanted() -> bool:
    return _given.get() is not None


def give(metric: object, columns: dict[str, Any]) -> None:
    """The values are kept, so they must not be views of the batch."""
    if (given := _given.get()) is not None:
        given.append((metric, columns))
