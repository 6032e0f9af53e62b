"""The cases that are worth a look: a result's worst, and those that differ between two."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from evalkit.base.text import counted, shortened, visible
from evalkit.evaluation.parts.evidence import Cases
from evalkit.report.table import Cell, Page, Table

_MOST_CASES = 2000
_LABELS = ("predicted", "target", "score", "label")  # which say what a case is, and not how good
_ROUNDING = 1e-5


def number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{float(value):.4g}"


def worst(cases: Cases, directions: Mapping[str, int]) -> Page:
    """With the worst by every column, so that sorting by any of them shows its true worst."""
    merits, total = _merits(cases, directions), len(cases.ids)
    each = [
        it for values, sign in merits.values() for it in ([values] if sign else [values, -values])
    ]
    order = np.lexsort(each[::-1]) if each else np.arange(total)
    ranks = [np.argsort(np.argsort(it[order], kind="stable")) for it in each] or [order]
    shown = order[np.sort(np.argsort(np.min(ranks, 0), kind="stable")[:_MOST_CASES])]
    names = {"id": cases.ids} | ({"group": cases.groups} if cases.groups else {})
    rows: list[list[Cell]] = [
        [
            *(visible(it[at]) for it in names.values()),
            *(number(it[at]) for it in cases.columns.values()),
        ]
        for at in shown.tolist()
    ]
    columns = [*names, *(shortened(it, 40) for it in cases.columns)]
    table = Table("", columns, "l" * len(names) + "r" * len(cases.columns), rows, sorts=True)
    title, notes = counted(total, "case"), []
    for column, (_, sign) in list(merits.items())[:1]:
        title += f", {'worst' if sign else 'lowest'} first by {shortened(column, 40)}"
    if total > len(rows):
        notes.append(f"These {len(rows):,} have the worst by each score. result.cases has all.")
    return Page(title, [table] if rows else [], footnotes=notes)


def changed(ours: Cases, theirs: Cases, directions: Mapping[str, int]) -> dict[str, Page]:
    """By the first column that both have. Of cases with one id, the first pairs with the first."""
    new, old = _merits(ours, directions), _merits(theirs, directions)
    if (column := next((it for it in new if it in old), None)) is None:
        return {}
    place = {name: at for at, name in enumerate(_numbered(theirs))}
    partner = np.array([place[name] for name in _numbered(ours)], int)
    (now, sign), before = new[column], old[column][0][partner]
    differs = ~np.isclose(now, before, _ROUNDING, 0) & ~np.isnan(now) & ~np.isnan(before)
    with np.errstate(invalid="ignore"):
        gains = np.where(differs, now - before, 0)
    stem = column.rpartition("/")[0] + "/" if "/" in column else ""
    both = [column, *(stem + it for it in ("predicted",))]
    both, same = (
        [it for it in names if it in ours.columns and it in theirs.columns]
        for names in (both, (stem + "target", stem + "label"))
    )
    heads = [f"{shortened(it, 30)}: {side}" for it in both for side in ("other", "this")]

    def page(what: str, found: Any) -> Page:
        rows: list[list[Cell]] = [
            [
                visible(ours.ids[at]),
                *(
                    number(v)
                    for it in both
                    for v in (theirs.columns[it][partner[at]], ours.columns[it][at])
                ),
                *(number(ours.columns[it][at]) for it in same),
            ]
            for at in sorted(found.tolist(), key=lambda at: -abs(gains[at]))[:_MOST_CASES]
        ]
        table = Table("", ["id", *heads, *same], "l" + "r" * len(heads + same), rows, sorts=True)
        cut = [f"These are the {len(rows):,} that moved most."] if len(found) > len(rows) else []
        title = (
            f"{what}: {len(found):,} of {counted(len(gains), 'case')}, by {shortened(column, 40)}"
        )
        return Page(title, [table] if rows else [], footnotes=cut)

    return {
        "broke": page("Broke" if sign else "Lower", np.flatnonzero(gains < 0)),
        "fixed": page("Fixed" if sign else "Higher", np.flatnonzero(gains > 0)),
    }


def _numbered(cases: Cases) -> list[tuple[Any, int]]:
    seen: defaultdict[Any, Iterator[int]] = defaultdict(itertools.count)
    return [(name, next(seen[name])) for name in cases.ids]


def _merits(cases: Cases, directions: Mapping[str, int]) -> dict[str, tuple[Any, int]]:
    """By column: values of which more is better, and the sign for that, or 0 if it is not known."""
    found = {}
    for column, values in cases.columns.items():
        stem, _, own = column.rpartition("/")
        labels = cases.columns.get(f"{stem}/label" if stem else "label")
        if own == "score" and labels is not None:  # of a ranking: how far it is on the right side
            scores = np.array(values, float)
            found[column] = (scores - np.median(scores)) * np.where(labels, 1, -1), 1
        elif (sign := _direction(column, directions)) or own not in _LABELS:
            found[column] = np.array(values, float) * (sign or 1), sign
    return dict(sorted(found.items(), key=lambda it: not it[1][1]))


def _direction(column: str, directions: Mapping[str, int]) -> int:
    """That of the score which the column is named after, as "dice_1" is after "dice"."""
    for name in (column.removesuffix("/value"), re.sub(r"_[0-9]+$", "", column)):
        for score, sign in directions.items():
            ends = (name, name.replace(".", "/"), name.rpartition("/")[2])
            if any(f"/{score}".endswith(f"/{it}") for it in ends):
                return sign
    return 0
