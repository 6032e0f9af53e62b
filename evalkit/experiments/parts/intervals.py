"""The interval of every number among the scores, and what to say of those that get none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evalkit.batches.walking import Path
from evalkit.experiments.parts.evidence import Blocks
from evalkit.experiments.parts.jackknife import Estimate, jackknife
from evalkit.experiments.parts.score_trees import is_single, mirrored, name_of, numbers_in

_FEWEST_OF_A_CLASS = 10
_MACRO = ("precision", "recall", "f1", "iou")
RARE_CLASSES = f"Some classes have under {_FEWEST_OF_A_CLASS} samples, which biases a macro average"


def estimates(scores: dict[str, Any], blocks: Blocks) -> dict[Path, Estimate]:
    left_out, sizes = dict(zip(blocks.paths, blocks.left_out, strict=True)), np.array(blocks.sizes)
    return {
        path: Estimate(why_not=RARE_CLASSES)
        if has_rare_classes(scores, path)
        else jackknife(value, np.array(left_out.get(path, np.nan)), sizes)
        for path, value in numbers_in(scores).items()
    }


def has_rare_classes(scores: Any, path: Path) -> bool:
    """For one of `Classification`'s macro averages. The jackknife cannot see what is absent."""
    if path[-1] not in _MACRO:
        return False
    for step in path[:-1]:
        scores = scores.get(step) if isinstance(scores, Mapping) else None
    by_class = scores.get("per_class") if isinstance(scores, Mapping) else None
    if not (isinstance(by_class, Mapping) and {"support", "f1"} <= by_class.keys()):
        return False
    occurs = ~np.isnan(by_class["f1"])
    return bool((np.array(by_class["support"])[occurs] < _FEWEST_OF_A_CLASS).any())


def shaped_like(scores: dict[str, Any], found: dict[Path, Estimate]) -> dict[str, Any]:
    return mirrored(scores, lambda path, _: found.get(path, Estimate())[:2])


def reasons(found: dict[Path, Estimate]) -> tuple[str, ...]:
    """A sentence for each reason, about the numbers that are not items of a list."""
    names: dict[str, list[str]] = {}
    for path, estimate in found.items():
        if estimate.why_not and is_single(path):
            names.setdefault(estimate.why_not, []).append(name_of(path))
    return tuple(f"No interval for {_some(them)}. {reason}." for reason, them in names.items())


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
