"""The gate's verdict, for a terminal and for a pull request."""

from evalkit.base.text import counted, seconds, visible
from evalkit.cli.gate import scores, timing
from evalkit.cli.gate.runs import Check, Run
from evalkit.diagnosis.ledger import Ledger
from evalkit.diagnosis.own_time import own_time
from evalkit.report import markdown
from evalkit.report.diff import Diff, page_of
from evalkit.report.shown import Shown
from evalkit.report.table import Cell, Page, Table

_MOST_NAMED = 3


class Gate(Shown):
    def __init__(self, before: list[Run], after: list[Run], threshold: float | None) -> None:
        self._sides = before, after
        self._checks = [Check("a run", failure=it.fault) for it in (*before, *after) if it.fault]
        self._has_runs = not self._checks
        if self._has_runs:
            self._checks = [timing.check(before, after, threshold)]
            self._checks += scores.checks(before, after)

    @property
    def passes(self) -> bool:
        return not any(it.failure for it in self._checks)

    def _page(self) -> Page:
        failures = [visible(it.failure) for it in self._checks if it.failure]
        more = [f"{len(failures) - _MOST_NAMED} more fail."] if failures[_MOST_NAMED:] else []
        verdict = " ".join(["Failed.", *failures[:_MOST_NAMED], *more]) if failures else "Passed."
        if not self._has_runs:
            return Page(verdict, [])
        rows: list[list[Cell]] = [[*it[:5], "fails" if it.failure else ""] for it in self._checks]
        table = Table("", ["", "before", "after", "change", "judged by", ""], "lrrrll", rows)
        old, new = map(_middle, self._sides)
        phases = page_of(Diff(old.record, new.record))
        notes = list(phases.footnotes)
        if max(sizes := [len(it) for it in self._sides]) > 1:
            notes.append(
                f"There are {counted(sizes[0], 'run')} before and {sizes[1]} after. The phases are "
                "those of each side's middle one."
            )
        if new.result is None and new.scores and len(new.record.passes) > 1:
            notes.append("A profile has only the scores that were computed last.")
        own = own_time(Ledger(new.record))
        if own.left_out > 0.05 * own.total:
            notes.append(
                f"{seconds(own.left_out)} around the loop looks like other work, and is not "
                "judged. If it is validation, put it under evalkit.timed.compute."
            )
        tables = [table, *(it._replace(title="The whole program") for it in phases.tables)]
        return Page(verdict, tables, remark=phases.verdict, footnotes=notes)

    def markdown(self) -> str:
        return f"<!-- evalkit gate -->\n{markdown.render(self._page())}"


def _middle(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda it: own_time(Ledger(it.record)).total)[len(runs) // 2]
