"""What a result keeps about its samples: enough to show it, save it, and pair it with another."""

from collections import Counter
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from evalkit.base.scores import Detailed
from evalkit.batches.walking import Path
from evalkit.evaluation.parts import blocks
from evalkit.evaluation.parts.blocks import Split
from evalkit.evaluation.parts.score_trees import is_single
from evalkit.evaluation.parts.tally import Entry, Names


class Blocks(msgspec.Struct, frozen=True):
    """One way to split the samples, and the scores whose intervals come from it."""

    sizes: list[int]
    checksums: list[float]  # of their targets
    digest: int  # of which samples are in which block
    paths: list[tuple[str | int, ...]]  # to the numbers among the scores
    left_out: list[list[float]]  # each of those numbers, without each block
    keeps_groups: bool = False  # each group lies in one block
    others: list["Blocks"] = []  # for the scores that need whole batches
    why_not: dict[str, str] = {}  # by name, for the scores that are in none of them


class Cases(msgspec.Struct, frozen=True):
    ids: Names
    columns: dict[str, list[float | int]]
    means: dict[str, str]  # for the name of a score, the column whose mean it may be
    groups: Names | None = None
    weights: dict[str, list[float]] = {}  # by column, where they are not all the same


class Samples:
    """Those that were scored, in the order of their batches."""

    def __init__(self, entries: dict[int, Entry], batches_are_drawn: bool) -> None:
        self.entries, self.batches_are_drawn = entries, batches_are_drawn
        sizes = [len(it.keys) for it in entries.values()]
        self.starts = dict(zip(entries, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.batches = np.repeat(np.array(list(entries), np.int64), sizes)
        self.keys = np.concatenate([np.empty(0, np.int64), *(it.keys for it in entries.values())])

    @cached_property
    def checksums(self) -> Any:
        each = (np.broadcast_to(it.checksums, len(it.keys)) for it in self.entries.values())
        return np.concatenate([np.empty(0), *each])

    @cached_property
    def each_group(self) -> Split:
        return Split(self.keys)

    @cached_property
    def each_batch(self) -> Split:
        return Split(self.batches)

    @cached_property
    def dealt(self) -> Split:
        return Split(blocks.by_key(self.keys))

    @cached_property
    def runs(self) -> Split:
        return Split(blocks.by_batch(self.batches))

    def dealt_but_for(self, unsplit: frozenset[int]) -> Split:
        if not unsplit:
            return self.dealt
        keys = self.keys.copy()
        for at in unsplit:
            keys[self.starts[at] :][: len(self.entries[at].keys)] = blocks.key_of_batch(at)
        return Split(blocks.by_key(keys))

    def blocks(self, split: Split, left_out: dict[Path, Any]) -> Blocks:
        kept = {path: it.tolist() for path, it in left_out.items() if is_single(path)}
        digest = int(np.sum(self.keys * (split.of + 1)) % 2**32)
        sizes, checksums = split.sizes.tolist(), split.sums(self.checksums).tolist()
        return Blocks(sizes, checksums, digest, list(kept), list(kept.values()), True)


def cases_of(samples: Samples, details: dict[Path, Detailed]) -> tuple[Cases, list[str]]:
    """In the data's order. Also names the metrics that have no value for each sample."""
    entries = samples.entries
    order = _data_order([place for it in entries.values() for place in it.places])
    found: dict[tuple[Path, str], Any] = {}
    weighed, lacking = {}, []
    for owner, detail in details.items():
        sizes = {at: len(it.keys) for at, it in entries.items() if len(it.keys)}
        rows = [detail.rows[at] for at in sizes if at in detail.rows]
        if not rows or [it.size for it in rows] != list(sizes.values()):
            lacking.append(".".join(owner))
            continue
        for column in rows[0].columns:
            if all(column in it.columns for it in rows):
                found[owner, column] = np.concatenate([it.columns[column] for it in rows])[order]
        if rows[0].weights is not None:
            weighed[owner] = np.concatenate([it.weights for it in rows])[order]
    ids, groups = (
        [name for it in entries.values() for name in getattr(it, field) or ()]
        for field in ("ids", "groups")
    )
    taken = ["id", "group"] if groups else ["id"]
    times = Counter([*taken, *(column or ".".join(owner) for owner, column in found)])
    cases = Cases(
        [ids[at] for at in order], {}, {}, [groups[at] for at in order] if groups else None
    )
    for (owner, column), values in found.items():
        short = column or ".".join(owner)
        name = short if times[short] == 1 else f"{'.'.join(owner)}/{column or 'value'}"
        cases.columns[name] = values.tolist()
        if not samples.batches_are_drawn:  # or else the cases are no independent draws
            cases.means["/".join(filter(None, (*owner, column)))] = name
        if owner in weighed and np.ptp(weighed[owner]) > 0 and values.dtype.kind == "f":
            cases.weights[name] = weighed[owner].astype(float).tolist()
    return cases, lacking


def _data_order(places: list[Any]) -> list[int]:
    def key(at: int) -> tuple[bool, Any, int]:
        index, row = places[at] if isinstance(places[at], tuple) else (places[at], 0)
        return isinstance(index, str), index, row

    return sorted(range(len(places)), key=key)
