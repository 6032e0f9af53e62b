"""`replay`: a loader that costs nothing, to measure the most that faster loading could win."""

from collections.abc import Iterable, Sized
from typing import TypeVar

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError

T = TypeVar("T")


def replay(batches: Iterable[T], *, times: int | None = None) -> list[T]:
    """The first batch, loaded now, as many `times` as there are batches.

    Time a run on it against the real one. Its scores mean nothing.
    """
    if times is None and not isinstance(batches, Sized):
        raise InputError(
            "These batches have no length. Say how many there are: replay(b, times=50)."
        )
    count = len(batches) if times is None else whole_number("times", times)  # type: ignore[arg-type]
    for first in batches:
        return [first] * count
    raise InputError("There is no batch to replay. Check that the loader is not empty or used up.")
