"""What can be assumed about a source of batches, which is little."""

import copy
from typing import Any

from torch.utils.data import DataLoader, Sampler

from evalkit.base.random_state import GENERATORS, fixed_seed


def length_of(source: Any) -> int | None:
    """What `len` says, or None if it fails. It is a hint: a stream may be longer or shorter.

    Some samplers draw their batches to count them, which must not change the batches to come.
    """
    try:
        with fixed_seed():
            return len(double_of(source) if isinstance(source, DataLoader | Sampler) else source)
    except Exception:  # samplers and streams raise anything from TypeError to RuntimeError
        return None


def double_of(original: Any) -> Any:
    """Of a loader or a sampler. It shares the data, and not what a draw would change."""
    if not hasattr(original, "__dict__") or hasattr(original, "__del__"):
        return original
    double = copy.copy(original)
    for name, value in vars(original).items():
        if name in ("sampler", "batch_sampler"):
            vars(double)[name] = double_of(value)
        elif isinstance(value, GENERATORS):
            vars(double)[name] = copy.deepcopy(value)
        elif type(value) is list and not type(original).__module__.startswith("torch."):
            vars(double)[name] = value[:]
    return double
