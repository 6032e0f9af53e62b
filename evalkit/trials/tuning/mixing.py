"""Whether a sample's output depends on the others in its batch, however the output is laid out.

A flattened output has no row for each sample, and a collate function may reorder the rows. So a
few samples run together, and each with only a copy of itself. Every vector that one gives on its
own must then be somewhere in the output for all, or the rows must match in another order.
"""

import contextlib
import functools
import itertools
import math
from typing import Any

import torch

from evalkit.batches.packing import copy_array, is_plain, pack
from evalkit.batches.walking import Path, leaves
from evalkit.trials.outputs import Outputs
from evalkit.trials.tuning.trials import Runner

_SAMPLES, _COLUMNS, _ROWS = 5, 32, 64  # that are compared
_MOST_NUMBERS = 500  # among more single numbers, any number has a close one


class Mixing:
    """Its changes are shares of the largest value, and NaN if nothing can be compared."""

    def __init__(self, runner: Runner) -> None:
        mixed = runner.samples.short_to_long(_SAMPLES)
        plan = [mixed, *([it, it] for it in mixed)]
        self._names = [str(it) for it in mixed]
        self._alone, self._together = Outputs(self._names), (None, None)
        self._vectors: list[dict[Path, torch.Tensor]] = []  # for each batch

        def keep(inputs: Any, output: Any) -> None:
            if self._vectors:
                self._alone.add([str(it) for it in plan[len(self._vectors)]], inputs, output)
            else:
                self._together = pack((inputs, output)).map(copy_array).unpack()
            found = [(path, it) for path, it in leaves(output) if _has_vectors(it)]
            self._vectors.append({(*path, _width(it)): _vectors(it) for path, it in found})

        with contextlib.suppress(Exception):  # a metric may fail on so few samples
            runner.run({}, runner.samples.loading(plan), keep)

    @functools.cached_property
    def change_anywhere(self) -> float:
        if len(self._vectors) <= len(self._names):
            return math.nan
        of_all, *each = self._vectors
        shared = [key for key in of_all if all(key in own for own in each)]  # not along the padding
        gaps = [_gap(own[key], of_all[key]) for own in each for key in shared]
        return max((gap for gap in gaps if not math.isnan(gap)), default=math.nan)

    def only_reorders(self, rounding: float) -> bool:
        """Whether the rows differ as they come, and are the same in some other order."""
        changes = map(self._change_in, itertools.permutations(self._names))
        return next(changes) > rounding and any(it <= rounding for it in changes)

    def _change_in(self, order: tuple[str, ...]) -> float:
        (together := Outputs(self._names)).add(order, *self._together)
        return together.change_from(self._alone)


def _has_vectors(leaf: Any) -> bool:
    """A single number, such as a loss, is about the whole batch."""
    if not isinstance(leaf, torch.Tensor) or not is_plain(leaf.as_subclass(torch.Tensor)):
        return False
    return leaf.is_floating_point() and leaf.numel() > 1


def _width(tensor: torch.Tensor) -> int:
    return tensor.shape[-1] if tensor.ndim > 1 else 1


def _vectors(tensor: torch.Tensor) -> torch.Tensor:
    """Along the last dimension."""
    width = _width(tensor)
    rows = tensor.detach().as_subclass(torch.Tensor).reshape(-1, width)
    return rows[:, :: -(-width // _COLUMNS)].cpu().double().nan_to_num(0.0, 0.0, 0.0)


def _gap(own: torch.Tensor, of_all: torch.Tensor) -> float:
    if own.shape[1] == 1 and len(of_all) > _MOST_NUMBERS:
        return math.nan
    nearest = torch.cdist(own[:: -(-len(own) // _ROWS)], of_all, math.inf).amin(1)
    return float(nearest.max()) / (float(own.where(own.abs() < 1e8, 0).abs().max()) or 1.0)
