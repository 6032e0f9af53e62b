"""Metrics that go on from one round to the next. Each round is a pool's whole epoch."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from evalkit.base.scores import Keys, singles
from evalkit.batches.cloning import clone
from evalkit.batches.packing import copy_array, pack
from evalkit.evaluation.choosing.stages import BLOCKS
from evalkit.evaluation.parts.blocks import Split
from evalkit.evaluation.parts.gaps import LeftOutScores
from evalkit.metrics import contract


def twin(metric: Any) -> Any:
    """A copy that shares any network inside it, as there is one for each candidate and block."""
    return clone(metric, shares=(torch.nn.Parameter,))


class Resumed:
    """Takes `state` as it is, and gives it back as the score. `numbers` are for the batches."""

    _needs_no_copy = True  # the wrapper inside makes one

    def __init__(self, state: Any, numbers: Sequence[int], merges: bool) -> None:
        self._inner, self._numbers, self._merges = state, numbers, merges

    def reset(self) -> None:
        pass

    def to(self, device: torch.device) -> None:
        contract.move_to(self._inner, device)

    @property
    def shrink(self) -> Any:
        return contract.shrink_of(self._inner)

    @property
    def merge(self) -> Any:
        return (lambda other: self._inner.merge(other._inner)) if self._merges else None

    def update(self, *args: Any) -> None:
        token = contract.batch_index.set(self._numbers[contract.current_index(0)])
        try:
            self._inner.update(*args)
        finally:
            contract.batch_index.reset(token)

    def compute(self) -> Any:
        return self._inner


class ByBlock:
    """A metric's score without each block of whole batches. A batch has its block's number.

    With `merge`, there is a copy for each block. Without, each copy gets all blocks but one.
    """

    def __init__(self, empty: Any, merges: bool) -> None:
        self._inner, self._merges = empty, merges
        self._states = {} if merges else {block: twin(empty) for block in range(BLOCKS)}

    def to(self, device: torch.device) -> None:
        for metric in (self._inner, *self._states.values()):
            contract.move_to(metric, device)

    @property
    def shrink(self) -> Any:
        return contract.shrink_of(self._inner)

    def update(self, *args: Any) -> None:
        block = contract.current_index(0)
        if self._merges:
            self._state(block).update(*args)
            return
        batch = pack(args)
        for state in (it for left_out, it in self._states.items() if left_out != block):
            state.update(*batch.map(copy_array).unpack())

    def merge(self, other: "ByBlock") -> None:
        for block, state in other._states.items():
            self._state(block).merge(state)

    def _state(self, block: int) -> Any:
        if block not in self._states:
            self._states[block] = twin(self._inner)
        return self._states[block]

    def left_out(self, path: Keys, value: float, split: Split) -> LeftOutScores:
        without = [number_in(twin(self._without(it)), path) for it in split.names.tolist()]
        return LeftOutScores(value, np.array(without), split.sizes)

    def _without(self, block: int) -> Any:
        """It may share the blocks' states."""
        if not self._merges:
            return self._states[block]
        merged = twin(self._inner)
        for other in self._states.keys() - {block}:
            merged.merge(self._states[other])
        return merged


def number_in(metric: Any, path: Keys) -> float:
    """NaN if it cannot be computed on so few samples, say for want of a class."""
    with contextlib.suppress(Exception):
        return float(dict(singles({path[0]: metric.compute()}))[path])
    return math.nan
