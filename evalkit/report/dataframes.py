"""The DataFrame views."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.base.checks import require
from evalkit.base.text import visible
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.hotspots import Blame, Hotspot, location
from evalkit.diagnosis.ledger import Ledger
from evalkit.report.per_batch import per_batch
from evalkit.timing.record import Record

if TYPE_CHECKING:
    from pandas import DataFrame


def frame(rows: Iterable[Sequence[Any]], columns: Sequence[str]) -> "DataFrame":
    """pandas prints text as it is, so control characters are spelled out first."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    return require("pandas").DataFrame(cells, columns=[_printable(name) for name in columns])


def _printable(cell: Any) -> Any:
    return visible(cell.expandtabs(4)) if isinstance(cell, str) else cell


def summary(record: Record) -> "DataFrame":
    columns = ["phase", "seconds", "share", "calls", "per_call", "warm_up", "sampled"]
    rows = ([getattr(row, name) for name in columns] for row in Ledger(record).rows)
    return frame(rows, columns).set_index("phase")


def spans(record: Record) -> "DataFrame":
    rows = record.spans.rows

    def column(values: list[Any], index: str) -> Any:
        return np.array([_printable(value) for value in values], object)[rows[index]]

    return require("pandas").DataFrame(
        {
            "lane": column([lane.name for lane in record.lanes], "lane"),
            "phase": column([label.phase for label in record.labels], "label"),
            "name": column([label.name for label in record.labels], "label"),
            "start": rows["start"] / 1e9,
            "end": rows["end"] / 1e9,
            "seconds": rows["own"] / 1e9,  # without the spans nested in it
            "depth": rows["depth"],
            "source": column([label.source for label in record.labels], "label"),
        }
    )


def tree(record: Record) -> "DataFrame":
    rows = (
        (phase, depth, node.name, node.file, node.line, node.seconds)
        for phase, root in call_tree.trees(Ledger(record)).items()
        for depth, node in root.walk()
    )
    return frame(rows, ["phase", "depth", "name", "file", "line", "seconds"])


def batches(record: Record) -> "DataFrame":
    found = per_batch(Ledger(record))
    rows = found.rows
    columns = {
        "validation": rows["validation"],
        "batch": found.numbers,
        "samples": np.where(rows["samples"] > 0, rows["samples"], np.nan),
        "seconds": found.seconds,
        "memory": rows["memory"],
    }
    if any(found.pass_names):
        names = dict(enumerate(map(visible, found.pass_names)))
        columns["during"] = np.array([names.get(it, "") for it in rows["validation"]], object)
    if rows["device_memory"].any():
        columns["device_memory"] = rows["device_memory"]
    for phase, seconds in found.phases.items():
        columns.setdefault(_printable(phase), seconds)
    return require("pandas").DataFrame(columns)


_LOCATED = ["file", "line", "function", "phase", "seconds"]


def hotspots(record: Record) -> "DataFrame":
    rows = (
        (it.file, it.line, it.function, phase, seconds, it.source, below, _library(library))
        for it, phase, seconds, below, library in Blame(record).hotspots
    )
    return frame(rows, [*_LOCATED, "source", "below", "library"])


def _library(spots: tuple[Hotspot, ...]) -> str:
    lines = (f"{location(it.frame.file, it.frame.line)} {it.frame.source}" for it in spots)
    return next(lines, "").rstrip()


def lines(record: Record) -> "DataFrame":
    phases: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for sample in record.samples:
        for index in sample.stack:
            seen = record.frames[index]
            phases[seen.file, seen.line][sample.phase] += round(sample.seconds * 1e6)
    rows = [
        (
            it.file,
            it.line,
            it.function,
            _most(phases[it.file, it.line]),
            it.seconds,
            it.hits,
            it.source,
        )
        for it in sorted(record.lines, key=lambda it: -it.seconds)
        if it.hits
    ]
    return frame(rows, [*_LOCATED, "hits", "source"])


def _most(phases: Counter[str]) -> str:
    """Empty for a line that the sampler never caught, such as one in a worker."""
    return phases.most_common(1)[0][0] if phases else ""
