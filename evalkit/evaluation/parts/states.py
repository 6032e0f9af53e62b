"""A copy of a metric for each block, kept beside the metric itself, which alone gives the score."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from evalkit.base.random_state import fixed_seed
from evalkit.base.scores import LeftOut
from evalkit.batches.cloning import clone
from evalkit.evaluation.parts import blocks
from evalkit.evaluation.parts.blocks import Keys
from evalkit.evaluation.parts.differences import added
from evalkit.evaluation.parts.jackknife import FEWEST_BLOCKS
from evalkit.evaluation.parts.score_trees import Numbers, numbers_in
from evalkit.metrics import contract
from evalkit.metrics.labels.inputs import as_tensor

_WAITING_BYTES, _WAITING_BATCHES = 4 << 20, 64


class States:
    """Whatever goes wrong here costs the intervals, and never the score."""

    def __init__(self, metric: Any) -> None:
        self._metric, self._failed = metric, False
        self._empty: Any = None
        self._states: dict[int, Any] = {}

    def before_update(self, index: int, keys: Keys | None, args: tuple[Any, ...]) -> None:
        """`keys` is None for a batch that cannot be taken apart."""
        with self._guarded():
            if not self._failed:
                self._empty = clone(self._metric) if self._empty is None else self._empty
                self._take(index, keys, args)

    def merge(self, other: Any) -> None:
        """Before the metrics themselves are merged."""
        self._failed |= other._failed
        with self._guarded():
            if not self._failed:
                self._settle()
                other._settle()
                self._empty = other._empty if self._empty is None else self._empty
                for block, state in other._states.items():
                    self._state(block).merge(state)
                self._fold()

    def to(self, device: torch.device) -> None:
        with self._guarded():
            self._settle()
            for metric in (self._empty, *self._states.values()):
                contract.move_to(metric, device)

    def left_out(self) -> tuple[dict[int, Numbers], Numbers | None]:
        """The score without each block, and with all of them."""
        with self._guarded():
            self._settle()
            if len(self._states) >= FEWEST_BLOCKS:
                return {block: self._score(but=block) for block in self._states}, self._score()
        return {}, None

    def checked(self, found: tuple[dict[int, Numbers], Numbers | None], score: Any) -> LeftOut:
        """The blocks are believed only for the numbers that together they give again."""
        without, together = found
        if self._failed:
            return LeftOut(without, frozenset())
        whole = numbers_in(score)
        again = whole if together is None else together
        agreed = (path for path, it in whole.items() if _agree(it, again.get(path, math.inf)))
        return LeftOut(without, frozenset(agreed))

    def _score(self, but: int | None = None) -> Numbers:
        merged = clone(self._empty)
        for block in sorted(self._states.keys() - {but}):
            merged.merge(self._states[block])
        # It may now share the blocks' states, and `compute` may change them.
        merged = merged if contract.needs_no_copy(merged) else clone(merged)
        try:
            return numbers_in(merged.compute())
        except Exception:  # say for want of a class
            return {}

    def _state(self, block: int) -> Any:
        if block not in self._states:
            self._states[block] = clone(self._empty)
        return self._states[block]

    def _fold(self) -> None:
        names = sorted(self._states)
        for name, block in zip(names, self._rule(np.array(names, np.int64)).tolist(), strict=True):
            if name != block:
                self._state(block).merge(self._states.pop(name))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._failed, self._states = True, {}

    def _rule(self, names: Keys) -> Keys:
        raise NotImplementedError

    def _take(self, index: int, keys: Keys | None, args: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def _settle(self) -> None:
        """Bring the blocks up to date with all that was taken."""
        raise NotImplementedError


def _agree(first: float, second: float) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-12)


class Dealt(States):
    """For a built-in metric, which has no side effects: each block is updated with its own rows."""

    def __init__(self, metric: Any) -> None:
        super().__init__(metric)
        self._unsplit: set[int] = set()
        self._waiting: list[tuple[Keys, list[torch.Tensor]]] = []  # to be dealt in fewer updates
        self._bytes = 0

    def _rule(self, names: Keys) -> Keys:
        return blocks.by_key(names)

    def _take(self, index: int, keys: Keys | None, args: tuple[Any, ...]) -> None:
        if shrink := contract.shrink_of(self._metric):
            args = shrink(*args)
        tensors = [as_tensor(it, "The batch").clone() for it in args]
        rows = len(tensors[0])
        if keys is None or not blocks.divides(keys, rows):
            keys = np.array([blocks.key_of_batch(index)])
            self._unsplit.add(index)
        if self._waiting and _kinds(tensors) != _kinds(self._waiting[0][1]):
            self._settle()
        self._waiting.append((keys.repeat(rows // len(keys)), tensors))
        self._bytes += sum(it.nbytes for it in tensors)
        if self._bytes > _WAITING_BYTES or len(self._waiting) >= _WAITING_BATCHES:
            self._settle()

    def _settle(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if not waiting:
            return
        keys, batches = zip(*waiting, strict=True)
        tensors = [torch.cat(it) for it in zip(*batches, strict=True)]
        known = np.array(list(self._states), np.int64)
        of_each_row = self._rule(np.concatenate([known, *keys]))[len(known) :]
        for block in np.unique(of_each_row).tolist():
            rows = torch.from_numpy(np.flatnonzero(of_each_row == block))
            self._state(block).update(*(it[rows] for it in tensors))
        self._fold()

    def merge(self, other: Any) -> None:
        super().merge(other)
        self._unsplit |= other._unsplit

    def checked(self, found: Any, score: Any) -> LeftOut:
        return super().checked(found, score)._replace(unsplit=frozenset(self._unsplit))


def _kinds(tensors: list[torch.Tensor]) -> list[Any]:
    return [(it.shape[1:], it.dtype, it.device) for it in tensors]


class Watched(States):
    """For any other that can merge: a block is what a run of batches added to its state."""

    def __init__(self, metric: Any) -> None:
        super().__init__(metric)
        self._before: Any = None
        self._open: int | None = None  # the block that the metric is being updated with

    def _rule(self, names: Keys) -> Keys:
        return blocks.by_batch(names)

    def _take(self, index: int, keys: Keys | None, args: tuple[Any, ...]) -> None:
        if (block := int(self._rule(np.array([index]))[0])) != self._open:
            self._settle()
            self._open = block

    def _settle(self) -> None:
        block, self._open = self._open, None
        if block is None:
            return
        now = clone(self._empty)
        now.merge(clone(self._metric))  # which leaves out what is only a cache
        self._state(block).merge(clone(added(now, self._before, self._empty)))
        self._before = now
        self._fold()

    def left_out(self) -> tuple[dict[int, Numbers], Numbers | None]:
        with fixed_seed():  # a `compute` may draw random numbers, and the real one is still to come
            return super().left_out()
