"""Metrics wrapped so that they also give their rows, and their score without each block."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.base.scores import Detailed
from evalkit.batches.cloning import clone
from evalkit.batches.packing import Uncopyable, copy_array, pack
from evalkit.experiments.parts.drawing import BLOCKS
from evalkit.experiments.parts.score_trees import Numbers, numbers_in
from evalkit.metrics import cases, contract
from evalkit.metrics.composed import with_members
from evalkit.pool.metric_set import MetricSet
from evalkit.timing.phases import INTERVALS


def wrapped(metrics: Any, blocks: bytes | None, rows: bool) -> dict[str, Any]:
    given = MetricSet.of(metrics).checked_for_merging()
    try:
        return {
            name: (Whole if blocks is None else ByBlock if name in given.mergeable else Repeated)(
                name, clone(metric), name in given.mergeable, blocks or b"", rows
            )
            for name, metric in given.templates.items()
        }
    except Uncopyable as error:
        raise InputError(
            f"Intervals and cases need copies of each metric, and one holds {error}. Make that "
            "object inside update(), or score that metric in a run of its own."
        ) from None


class Whole:
    """One state for all batches. It makes a copy of a batch for each metric that needs one."""

    _needs_no_copy = True

    def __init__(self, name: str, metric: Any, merges: bool, blocks: bytes, rows: bool) -> None:
        self._name, self._inner, self._merges = name, metric, merges
        self._blocks, self._wants_rows = blocks, rows
        self.reset()

    def reset(self) -> None:
        self._inner.reset()
        self._rows: dict[int, dict[tuple[str, str], Any]] = {}  # by batch
        self._copies: dict[int, Any] = {}  # by block

    def _parts(self) -> list[Any]:
        return [self._inner]

    @property
    def shrink(self) -> Any:
        return contract.shrink_of(self._inner)

    def to(self, device: torch.device) -> None:
        for metric in (self._inner, *self._copies.values()):
            contract.move_to(metric, device)

    def update(self, *args: Any) -> None:
        self._feed(self._inner, args, self._wants_rows)

    def _feed(self, metric: Any, args: Any, wants_rows: bool) -> None:
        if not contract.needs_no_copy(metric):
            args = pack(args).map(copy_array).unpack()
        if not wants_rows:
            metric.update(*args)
            return
        with cases.collected() as given:
            metric.update(*args)
        members = with_members(metric, self._name)  # an inner one comes later
        paths = {id(part): path for path, it in members for part in contract.with_parts(it)}
        self._rows[contract.current_index(0)] = {
            (paths[id(owner)], column): values
            for owner, columns in given
            if id(owner) in paths
            for column, values in columns.items()
        }

    @property
    def _block(self) -> int:
        return self._blocks[contract.current_index(0) % len(self._blocks)]

    @property
    def merge(self) -> Any:
        return self._merge if self._merges else None

    def _merge(self, other: "Whole") -> None:
        self._inner.merge(other._inner)
        self._rows |= other._rows

    def compute(self) -> Detailed:
        return self._detailed(self._inner.compute(), iter(()))

    def _detailed(self, score: Any, without: Iterator[tuple[int, Any]]) -> Detailed:
        left_out: dict[int, Numbers] = {}
        with INTERVALS if self._blocks else contextlib.nullcontext():
            for block, metric in without:
                with contextlib.suppress(Exception):  # say for want of a class; it gets no interval
                    left_out[block] = numbers_in(metric.compute())
        rows = {
            batch: {column: torch.as_tensor(it).cpu().numpy() for column, it in columns.items()}
            for batch, columns in self._rows.items()
        }
        return Detailed(score, left_out, rows)


class ByBlock(Whole):
    """A state for each block. `_inner` stays empty, as the model for those."""

    _needs_no_copy = True

    def update(self, *args: Any) -> None:
        if (block := self._block) not in self._copies:
            self._copies[block] = clone(self._inner)
        self._feed(self._copies[block], args, self._wants_rows)

    def _merge(self, other: Whole) -> None:
        self._rows |= other._rows
        for block, state in other._copies.items():
            if block not in self._copies:
                self._copies[block] = clone(self._inner)
            self._copies[block].merge(state)

    def compute(self) -> Detailed:
        blocks = sorted(self._copies) if len(self._copies) > 1 else []
        without = ((block, self._merged(but=block)) for block in blocks)
        return self._detailed(self._merged().compute(), without)

    def _merged(self, but: int | None = None) -> Any:
        whole = clone(self._inner)
        for block in sorted(self._copies.keys() - {but}):
            whole.merge(self._copies[block])
        # The states may now be shared, and `compute` may change them.
        return whole if contract.needs_no_copy(whole) else clone(whole)


class Repeated(Whole):
    """For a metric that cannot merge: a copy for each block, which gets all the other blocks."""

    _needs_no_copy = True

    def update(self, *args: Any) -> None:
        self._copies = self._copies or {block: clone(self._inner) for block in range(BLOCKS)}
        super().update(*args)
        for block, metric in self._copies.items():
            if block != self._block:
                self._feed(metric, args, wants_rows=False)

    def compute(self) -> Detailed:
        return self._detailed(self._inner.compute(), iter(self._copies.items()))
