"""The numbers inside a score, which may be a dict of dicts, lists and tensors."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from evalkit.batches.walking import Path

Numbers = dict[Path, float]

_LONGEST = 10_000  # beyond this, a list is data and no set of scores


def plain(value: Any) -> Any:
    """A tensor or a NumPy value as Python's numbers and lists."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().tolist()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def mirrored(score: Any, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The same dicts and lists, with `leaf(path, number)` for each number, and None for others."""
    if isinstance(score, torch.Tensor | np.ndarray) and np.prod(score.shape) > _LONGEST:
        return None
    if isinstance(score := plain(score), Mapping):
        return {key: mirrored(it, leaf, (*path, str(key))) for key, it in score.items()}
    if isinstance(score, list | tuple) and len(score) <= _LONGEST:
        return [mirrored(it, leaf, (*path, at)) for at, it in enumerate(score)]
    return leaf(path, score) if isinstance(score, Real) else None


def numbers_in(score: Any) -> Numbers:
    """Without whole numbers, which are counts or labels."""
    found: Numbers = {}
    mirrored(score, lambda path, it: isinstance(it, Integral) or found.setdefault(path, float(it)))
    return found


def is_single(path: Path) -> bool:
    """Whether it stands on its own, and is no item of a list."""
    return not any(isinstance(step, int) for step in path)
