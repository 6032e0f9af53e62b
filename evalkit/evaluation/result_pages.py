"""A result's scores, as a page."""

import math
from collections.abc import Sequence
from typing import Any

from evalkit.base.scores import name_of
from evalkit.base.text import shortened, visible
from evalkit.batches.walking import Path
from evalkit.evaluation.parts.case_pages import number
from evalkit.evaluation.parts.score_trees import is_single, mirrored
from evalkit.report.table import Cell, Page, scores_page


def scores(
    metrics: dict[str, Any], intervals: Any, about: str, notes: Sequence[str], complete: bool
) -> Page:
    rows: list[list[Cell]] = []

    def add(path: Path, value: Any) -> None:
        if is_single(path):
            pair = interval_at(intervals, path) if isinstance(value, float) else None
            shown = (
                ""
                if not pair
                else "none"
                if math.isnan(pair[0])
                else "{:.4g} to {:.4g}".format(*pair)
            )
            rows.append([shortened(name_of(path), 60), number(value), shown])

    mirrored(metrics, add)
    page, about = scores_page(["", "score", "95% interval"], rows), visible(about)
    return page._replace(
        verdict=page.verdict if complete else about or "Scores of a part",
        remark=visible(" ".join(notes)),
        footnotes=[*page.footnotes, about] if about and complete else page.footnotes,
    )


def interval_at(tree: Any, path: Path) -> Any:
    for step in path:
        tree = (
            {str(key): it for key, it in tree.items()}.get(step) if isinstance(tree, dict) else None
        )
    return tree if isinstance(tree, tuple) and len(tree) == 2 else None
