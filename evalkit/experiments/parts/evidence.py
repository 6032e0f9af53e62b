"""What a result keeps about its samples: enough to show it, save it, and pair it with another."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np

from evalkit.base.errors import InputError
from evalkit.base.scores import Detailed
from evalkit.batches.walking import Path
from evalkit.experiments.parts.drawing import BLOCKS, Draw
from evalkit.experiments.parts.tally import Entry


class Blocks(msgspec.Struct, frozen=True):
    """Of those that have samples."""

    sizes: list[int]
    checksums: list[float]  # of their targets
    digest: int  # of their samples' places in the data
    paths: list[tuple[str | int, ...]]  # to the numbers among the scores
    left_out: list[list[float]]  # each of those numbers, without each block


class Cases(msgspec.Struct, frozen=True):
    ids: list[int | str]
    columns: dict[str, list[float | int]]
    means: dict[str, str]  # for the name of a score, the column whose mean it may be


def blocks_of(draw: Draw, entries: dict[int, Entry], scores: dict[str, Detailed]) -> Blocks:
    sizes, checksums = np.zeros(BLOCKS, int), np.zeros(BLOCKS)
    for at, entry in entries.items():
        block = draw.blocks[at % len(draw.blocks)]
        # The plan knows the samples even where the output is a flat list of their tokens.
        sizes[block] += (
            len(draw.plan[at]) if draw.plan and draw.unit == "samples" else entry.samples or 1
        )
        checksums[block] += entry.checksum
    used = np.flatnonzero(sizes).tolist()
    found: dict[Path, list[float]] = {}
    for name, score in scores.items():
        without = [score.left_out.get(block, {}) for block in used]
        for path in {path: None for numbers in without for path in numbers}:
            found[name, *path] = [numbers.get(path, np.nan) for numbers in without]
    totals = sizes[used].tolist(), checksums[used].tolist()
    return Blocks(*totals, draw.digest, list(found), list(found.values()))


def cases_of(
    draw: Draw, entries: dict[int, Entry], scores: dict[str, Detailed]
) -> tuple[Cases, list[str]]:
    """In the data's order. Also names the metrics that have no value for each sample."""
    batches = sorted(entries)
    ids = [entries[at].ids or [] for at in batches]
    order = _data_order(draw, batches, list(map(len, ids)))
    found: dict[tuple[str, str], Any] = {}
    lacking = []
    for name, score in scores.items():
        before, rows = len(found), [score.rows.get(at, {}) for at in batches]
        for key in {key: None for columns in rows for key in columns}:
            parts = [columns.get(key, np.empty(0)) for columns in rows]
            if list(map(len, parts)) == list(map(len, ids)):
                found[key] = np.concatenate(parts)[order].tolist()
        lacking += [name] * (len(found) == before)
    times = Counter(["id", *(column or path for path, column in found)])
    columns, means = {}, {}
    for (path, column), values in found.items():
        short = column or path
        name = short if times[short] == 1 else f"{path}/{column or 'value'}"
        columns[name], means["/".join(filter(None, (path.replace(".", "/"), column)))] = (
            values,
            name,
        )
    flat = [it for batch in ids for it in batch]
    return Cases([flat[at] for at in order], columns, means), lacking


def _data_order(draw: Draw, batches: list[int], sizes: list[int]) -> list[int]:
    if draw.plan is None:
        return list(range(sum(sizes)))
    keys: list[Any] = []
    for at, size in zip(batches, sizes, strict=True):
        places = draw.plan[at]
        if draw.unit == "samples" and len(places) != size:
            raise InputError(f"ids= gave {size} ids for a batch of {len(places)} samples.")
        keys += places if len(places) == size else places[:1] * size
    keys = keys if all(isinstance(it, int | np.integer) for it in keys) else list(map(repr, keys))
    return sorted(range(len(keys)), key=keys.__getitem__)
