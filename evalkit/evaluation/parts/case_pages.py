"""The cases that are worth a look: a result's worst, and those that differ between two."""

import itertools
import math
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
_ROUNDING, _HUGE = 1e-5, 1e300


def number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{float(value):.4g}"


def worst(cases: Cases, directions: Mapping[str, int], scores: Mapping[str, float]) -> Page:
    """With the worst by every column, so that sorting by any of them shows its true worst."""
    merits, total = _merits(cases, directions), len(cases.ids)
    spoilt = {name: 1 for name, it in scores.items() if math.isnan(it)}
    for column, (values, _) in merits.items():  # elsewhere, a case without a value does not count
        values[np.isnan(values) & bool(_direction(column, spoilt))] = -np.inf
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
    was = np.array(theirs.columns[column], float)[partner]
    is_same = np.isclose(np.array(ours.columns[column], float), was, _ROUNDING, 0, equal_nan=True)
    now, before = (
        np.nan_to_num(it, nan=-_HUGE, posinf=_HUGE, neginf=-_HUGE) for it in (now, before)
    )
    gains = np.where(is_same, 0, now - before)
    stem, shared = "".join(column.rpartition("/")[:2]), ours.columns.keys() & theirs.columns.keys()
    both = [it for it in (column, f"{stem}predicted") if it in shared]
    same = [it for it in (f"{stem}target", f"{stem}label") if it in shared]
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
        if own == "score" and labels is not None:
            found[column] = _pairs_in_order(np.array(values, float), np.array(labels, bool)), 1
        elif (sign := _direction(column, directions)) or own not in _LABELS:
            found[column] = np.array(values, float) * (sign or 1), sign
    return dict(sorted(found.items(), key=lambda it: not it[1][1]))


def _pairs_in_order(scores: Any, labels: Any) -> Any:
    """For each case, the share of the other class's that it is on the right side of."""
    found = np.ones(len(scores))
    for own, sign in ((labels, 1), (~labels, -1)):
        others = np.sort(sign * scores[~own])
        below = sum(np.searchsorted(others, sign * scores[own], it) for it in ("left", "right"))
        found[own] = below / 2 / max(1, len(others))
    return found


def _direction(column: str, directions: Mapping[str, int]) -> int:
    """That of the score which the column is named after, as "dice_1" is after "dice"."""
    for name in (column.removesuffix("/value"), re.sub(r"_[0-9]+$", "", column)):
        for score, sign in directions.items():
            ends = (name, name.replace(".", "/"), name.rpartition("/")[2])
            if any(f"/{score}".endswith(f"/{it}") for it in ends):
                return sign
    return 0
