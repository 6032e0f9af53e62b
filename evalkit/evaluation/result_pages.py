"""A result's scores and its cases, as pages."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from evalkit.base.text import counted, shortened, visible
from evalkit.batches.walking import Path
from evalkit.evaluation.parts.evidence import Cases
from evalkit.evaluation.parts.score_trees import is_single, mirrored, name_of
from evalkit.report.table import Cell, Page, Table, scores_page

_MOST_CASES = 2000


def scores(
    metrics: dict[str, Any], intervals: Any, about: str, notes: Sequence[str], complete: bool
) -> Page:
    rows: list[list[Cell]] = []

    def add(path: Path, value: Any) -> None:
        if is_single(path):
            pair = _at(intervals, path) if isinstance(value, float) else None
            shown = (
                ""
                if not pair
                else "none"
                if math.isnan(pair[0])
                else "{:.4g} to {:.4g}".format(*pair)
            )
            rows.append([shortened(name_of(path), 60), _number(value), shown])

    mirrored(metrics, add)
    page, about = scores_page(["", "score", "95% interval"], rows), visible(about)
    return page._replace(
        verdict=page.verdict if complete else about or "Scores of a part",
        remark=visible(" ".join(notes)),
        footnotes=[*page.footnotes, about] if about and complete else page.footnotes,
    )


def cases(found: Cases) -> Page:
    records = itertools.islice(zip(found.ids, *found.columns.values(), strict=True), _MOST_CASES)
    rows: list[list[Cell]] = [[visible(name), *map(_number, rest)] for name, *rest in records]
    columns = ["id", *(shortened(it, 40) for it in found.columns)]
    title = counted(len(found.ids), "case")
    note = f"These are the first {len(rows):,}. result.cases has all."
    cut = [note] if len(found.ids) > len(rows) else []
    return Page(title, [Table("", columns, "l" + "r" * len(found.columns), rows)], footnotes=cut)


def _at(tree: Any, path: Path) -> Any:
    for step in path:
        tree = (
            {str(key): it for key, it in tree.items()}.get(step) if isinstance(tree, dict) else None
        )
    return tree if isinstance(tree, tuple) and len(tree) == 2 else None


def _number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{float(value):.4g}"
