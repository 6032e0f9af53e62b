"""`replay`: a loader that costs nothing, to measure the most that faster loading could win."""

from collections.abc import Iterable
from typing import TypeVar

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.data.loaders import length_of

T = TypeVar("T")


def replay(batches: Iterable[T], *, times: int | None = None) -> list[T]:
    """The first batch, loaded now, as many `times` as there are batches.

    Time a run on it against the real one. Its scores mean nothing.
    """
    count = length_of(batches) if times is None else whole_number("times", times)
    if count is None:
        raise InputError(
            "These batches have no length. Say how many there are: replay(b, times=50)."
        )
    for first in batches:
        return [first] * count
    raise InputError("There is no batch to replay. Check that the loader is not empty or used up.")
