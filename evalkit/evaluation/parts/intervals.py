"""The interval of every number among the scores, and what to say of those that get none."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from evalkit.base.scores import Detailed, LeftOut, name_of
from evalkit.batches.walking import Path
from evalkit.evaluation.parts.blocks import Split
from evalkit.evaluation.parts.evidence import Blocks, Samples
from evalkit.evaluation.parts.jackknife import (
    FEWEST_BLOCKS,
    NOT_FINITE,
    Estimate,
    alone,
    is_ordered,
    jackknife,
)
from evalkit.evaluation.parts.means import Columns, Terms
from evalkit.evaluation.parts.score_trees import is_single, mirrored, numbers_in

_FEWEST_OF_A_CLASS = 10
_MACRO = ("precision", "recall", "f1", "iou")
RARE_CLASSES = f"Some classes have under {_FEWEST_OF_A_CLASS} samples, which biases a macro average"

_FIX = (
    "Use a built-in metric, or a Mean whose function gives a value for each sample, as a loss does "
    'with reduction="none"'
)
_NO_MERGE = f"The metric has no merge(), so it cannot be scored on a part of the data. {_FIX}"
_NO_SUMS = f"The metric's state cannot be copied, or is not made of sums and lists. {_FIX}"
_NO_MEAN = "It is not the mean of the values that the metric gives for each sample"
_WHOLE = "It is known only for whole batches, and"
_FEW_BATCHES = f"{_WHOLE} there are too few batches. It takes {FEWEST_BLOCKS}. {_FIX}"
_ORDERED = f"{_WHOLE} those are ordered, as when the data is sorted. {_FIX}"
_SPANNING = f"{_WHOLE} a group or an id has samples in several batches. {_FIX}"


class _Found(NamedTuple):
    estimate: Estimate
    split: Split | None = None  # by which it can be paired
    left_out: Any = None


def estimates(
    samples: Samples, details: dict[Path, Detailed]
) -> tuple[dict[Path, Estimate], Blocks]:
    """Also what `versus` needs."""
    found: dict[Path, _Found] = {}
    faults = _faults_of_batches(samples)
    for owner, detail in details.items():
        columns, left_out = Columns(samples, detail), detail.left_out
        if left_out is None or left_out.unsplit is None:
            split = samples.runs
        else:
            split = samples.dealt_but_for(left_out.unsplit)
        for path, value in numbers_in(detail.score).items():
            if not math.isfinite(value):
                own = _Found(Estimate(why_not=NOT_FINITE))
            elif (terms := columns.terms(path, value)) is not None:
                own = _of_a_mean(value, terms, samples, faults)
            elif left_out is None:
                own = _Found(Estimate(why_not=_NO_MEAN if detail.rows else _NO_MERGE))
            elif faults and split is not samples.dealt:
                own = _Found(Estimate(why_not=faults))
            else:
                own = _of_blocks(path, value, left_out, split)
            if math.isfinite(value) and has_rare_classes(detail.score, path):
                own = own._replace(estimate=Estimate(why_not=RARE_CLASSES))
            found[*owner, *path] = own
    return {path: it.estimate for path, it in found.items()}, _for_pairing(samples, found)


def _faults_of_batches(samples: Samples) -> str:
    """Why whole batches are no independent draws. Nothing, if they may be."""
    batches, groups = samples.each_batch, samples.each_group
    if len(batches.names) < FEWEST_BLOCKS:
        return _FEW_BATCHES
    if len(np.unique(groups.of * len(batches.names) + batches.of)) > len(groups.names):
        return _SPANNING
    targets = batches.sums(samples.checksums) / batches.sizes
    return _ORDERED if not samples.batches_are_drawn and is_ordered(targets, batches.sizes) else ""


def _of_a_mean(value: float, terms: Terms, samples: Samples, faults: str) -> _Found:
    if terms.by_batch and faults:
        return _Found(Estimate(why_not=faults))
    units = samples.each_batch if terms.by_batch else samples.each_group
    _, left_out, sizes, _ = terms.left_out(value, units)
    left_out, sizes = left_out[sizes > 0], sizes[sizes > 0]
    may_be_ordered = terms.by_batch and not samples.batches_are_drawn
    if may_be_ordered and is_ordered(alone(value, left_out, sizes), sizes):
        return _Found(Estimate(why_not=_ORDERED))
    split = samples.runs if terms.by_batch else samples.dealt
    return _Found(jackknife(value, left_out, sizes), split, terms.left_out(value, split).without)


def _of_blocks(path: Path, value: float, found: LeftOut, split: Split) -> _Found:
    if path not in found.trusted:
        return _Found(Estimate(why_not=_NO_SUMS))
    # A block is absent if none of its rows reached the metric.
    without = (found.without.get(block, {path: value}) for block in split.names.tolist())
    left_out = np.array([numbers.get(path, np.nan) for numbers in without])
    if found.unsplit is None and is_ordered(alone(value, left_out, split.sizes), split.sizes):
        return _Found(Estimate(why_not=_ORDERED))
    return _Found(jackknife(value, left_out, split.sizes), split, left_out)


def _for_pairing(samples: Samples, found: dict[Path, _Found]) -> Blocks:
    by_split: defaultdict[Split, dict[Path, Any]] = defaultdict(dict, {samples.dealt: {}})
    why_not = {}
    for path, own in found.items():
        if own.split is not None:
            by_split[own.split][path] = own.left_out
        elif is_single(path):
            why_not[name_of(path)] = own.estimate.why_not
    first, *others = (samples.blocks(*it) for it in by_split.items())
    return msgspec.structs.replace(first, others=others, why_not=why_not)


def has_rare_classes(scores: Any, path: Path) -> bool:
    """For one of `Classification`'s macro averages. The jackknife cannot see what is absent."""
    if not path or path[-1] not in _MACRO:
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
    first = ", ".join(names[:6])
    return f"{first} and {len(names) - 6} more" if len(names) > 6 else first
