"""Finds the scores that cannot show a change, as they are at an end of their range."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from evalkit.trials.agreement import parts_of


def stuck_scores(scores: Any) -> list[str]:
    """Their names. A score with a value for each class is stuck only if all of those are."""
    kinds: dict[str, list[tuple[str, bool]]] = {}
    for kind, name, values in _floats(scores, "", ""):
        is_stuck = all(it in (0, 1) or math.isnan(it) for it in values)
        kinds.setdefault(kind, []).append((name or "The score", is_stuck))
    kinds.pop("epoch", None)
    return [each[0][0] for each in kinds.values() if all(it for _, it in each)]


def _floats(score: Any, kind: str, name: str) -> Iterator[tuple[str, str, list[float]]]:
    """Keys that differ only in their digits, or in what lies above them, are of one kind."""
    if isinstance(score, torch.Tensor | np.ndarray | np.generic | float):
        values = (score if torch.is_tensor(score) else np.asarray(score)).reshape(-1).tolist()
        if values and isinstance(values[0], float):
            yield kind, name, values
        return
    for key, part in (parts_of(score) or {}).items():
        if isinstance(score, list | tuple):  # such as a loss and an accuracy
            yield from _floats(part, f"{kind}[{key}]", f"{name or 'Score'}[{key}]")
        else:
            own = re.sub(r"\d", "", str(key)) or kind
            yield from _floats(part, own, f"{name}/{key}" if name else str(key))
