"""What `a.versus(b)` returns."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from evalkit.base import text
from evalkit.base.system.files import StrPath, write_atomically
from evalkit.evaluation.parts import case_pages
from evalkit.evaluation.parts.evidence import Cases
from evalkit.report.dataframes import frame
from evalkit.report.pictures import plots
from evalkit.report.shown import Shown
from evalkit.report.table import Cell, Page, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_COLOURS = {"better": "#009E73", "worse": "#D55E00", "higher": "#0072B2", "lower": "#0072B2"}


class Row(NamedTuple):
    score: str
    this: float
    other: float
    difference: float
    low: float
    high: float
    why_not: str  # there is no interval
    better: int  # the sign of a change for the better, or 0 if that is not known

    @property
    def verdict(self) -> str:
        if not (sign := (self.low > 0) - (self.high < 0)):
            return "not shown to be better" if self.better else "not shown to differ"
        if self.better:
            return "better" if sign == self.better else "worse"
        return "higher" if sign > 0 else "lower"

    @property
    def interval(self) -> str:
        return "none" if math.isnan(self.low) else f"{self.low:+.3g} to {self.high:+.3g}"


@dataclass(frozen=True, repr=False)
class Versus(Shown):
    """The verdict is about the first score. Among many, one would often differ by chance."""

    _rows: tuple[Row, ...]
    _remark: str
    _ours: Cases | None
    _theirs: Cases | None

    @property
    def table(self) -> "DataFrame":
        """For each score, this result's minus the other's, with a 95% interval."""
        columns = ("score", "this", "other", "difference", "low", "high", "verdict")
        return frame([(*row[:6], row.verdict) for row in self._rows], columns).set_index("score")

    def _page(self) -> Page:
        first = self._rows[0]
        how_sure = (
            f"{first.why_not}." if first.why_not else f"The 95% interval is {first.interval}."
        )
        verdict = (
            f"On {text.shortened(first.score, 60)}, this result is {first.verdict}: "
            f"{first.this:.4g} against {first.other:.4g}. {how_sure}"
        )
        rows: list[list[Cell]] = [
            [
                text.shortened(row.score, 60),
                *(f"{it:.4g}" for it in (row.this, row.other)),
                f"{row.difference:+.3g}",
                row.interval,
                row.verdict,
            ]
            for row in self._rows
        ]
        table = Table("", ["", "this", "other", "difference", "95% interval", ""], "lrrrrl", rows)
        reasons = dict.fromkeys(f"{row.why_not}." for row in self._rows[1:] if row.why_not)
        chance = ["About 1 score in 20 differs by chance alone."] if len(rows) > 1 else []
        footnotes = [*chance, *(f"Without an interval: {it}" for it in reasons)]
        return Page(verdict, [table], remark=self._remark, footnotes=footnotes)

    def to_html(self, path: StrPath) -> None:
        """Write one self-contained page. With `ids`, it has the cases that broke or were fixed."""
        from evalkit.report import page

        whole, changed = self._page(), {}
        if self._ours and self._theirs:
            directions = {row.score: row.better for row in self._rows if row.better}
            changed = case_pages.changed(self._ours, self._theirs, directions)
        else:
            hint = "To see which cases changed, pass ids= to both runs."
            whole = whole._replace(footnotes=[*whole.footnotes, hint])
        write_atomically(path, page.plain("comparison", whole, changed).encode())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each difference with its interval, as a share of the other result's score."""
        ax = plots.axes(ax, 1.3 + 0.4 * len(self._rows))
        for at, row in enumerate(self._rows):
            unit, colour = abs(row.other) / 100 or math.nan, _COLOURS.get(row.verdict, "#777777")
            ax.plot([row.low / unit, row.high / unit], [at, at], color=colour, linewidth=2)
            ax.plot(row.difference / unit, at, "o", color=colour)
            label = f"{row.difference:+.3g}, {'no interval' if row.why_not else row.verdict}"
            place = ax.get_yaxis_transform()
            ax.annotate(label, (1, at), (8, 0), place, "offset points", va="center", color=colour)
        ax.axvline(0, color="#999999", linewidth=1, zorder=0)
        plots.name_rows(ax, (row.score for row in self._rows))
        ax.set_xlabel("difference, in percent of the other result's score")
        ax.set_title("This result minus the other, with 95% intervals", loc="left")
        return ax
