"""What some batches added to a metric's state, read from copies of it before and after them.

So a metric of the user's is updated just as in a plain run. This suits state that is sums and
collections. For any other the result is wrong, which the caller finds by merging the parts again.
"""

import copy
import inspect
from numbers import Number
from typing import Any

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray)


def added(now: Any, before: Any, empty: Any, inside: tuple[int, ...] = ()) -> Any:
    """`empty`, as if it had seen only what came after `before`. It shares parts with all three."""
    if before is None or isinstance(now, bool) or id(now) in inside:
        return now
    inside = (*inside, id(now))
    if isinstance(now, (Number, *_ARRAYS)):
        return _added_numbers(now, before, empty)
    if isinstance(now, set):
        return now - before
    if isinstance(now, list) and (len(now) > len(before) or not empty):
        return now[len(before) :]
    if type(now) in (list, tuple) and len(now) == len(before):
        parts = zip(now, before, empty or [None] * len(now), strict=True)
        return type(now)(added(*it, inside) for it in parts)
    if isinstance(now, dict):
        twin, empty = copy.copy(now), empty or {}
        for key in now.keys() & before.keys():
            if key not in empty and _are_equal(now[key], before[key]):
                del twin[key]
            else:
                twin[key] = added(now[key], before[key], empty.get(key), inside)
        return twin
    if now is before or inspect.isroutine(now) or not hasattr(now, "__dict__"):
        return now
    twin, earlier, first = copy.copy(now), vars(before), getattr(empty, "__dict__", {})
    for name, value in vars(now).items():
        vars(twin)[name] = added(value, earlier.get(name), first.get(name), inside)
    return twin


def _added_numbers(now: Any, before: Any, empty: Any) -> Any:
    if _are_equal(now, before):
        return now if empty is None else empty
    if np.ndim(before) and len(now) > len(before):
        return now[len(before) :]
    return now - before


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, _ARRAYS) and isinstance(second, _ARRAYS):
        return first.shape == second.shape and bool(torch.as_tensor(first == second).all())
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # they hold arrays
        return False
