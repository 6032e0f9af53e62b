"""The outcome of `tune`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from evalkit.base import text
from evalkit.changes.settings import Settings
from evalkit.report.dataframes import frame
from evalkit.report.pictures import plots
from evalkit.report.pictures.palette import colour
from evalkit.report.shown import Shown
from evalkit.report.table import Bar, Cell, Page, Table
from evalkit.trials.agreement import FLOAT32

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


class Row(NamedTuple):
    change: str  # from the baseline
    seconds: float  # for a whole pass; NaN if it did not run
    speedup: float
    score_change: float  # the largest, as a share of the score
    memory: float  # bytes
    kept: bool
    note: str

    @property
    def ran(self) -> bool:
        return not math.isnan(self.seconds)

    @property
    def moved(self) -> bool:
        return self.score_change > FLOAT32

    @property
    def colour(self) -> str:
        """Green if it is kept, red if it moved a score, and otherwise grey."""
        return colour("accumulate" if self.kept else "compute" if self.moved else "unaccounted")


class Code(str):
    """Shows as code, and not as a quoted string."""

    __slots__ = ()

    def __repr__(self) -> str:
        return text.visible_lines(self)


@dataclass(frozen=True, repr=False)
class Tuning(Shown):
    options: dict[str, Any]  # keywords for `evaluate`, with any predict, truth and count
    seconds: float  # that a whole pass should take with them
    code: str
    _rows: tuple[Row, ...]
    _verdict: str
    _footnotes: tuple[str, ...]

    @property
    def settings(self) -> Settings:
        """For `faster`, or for `evaluate`."""
        return self.options.get("settings", Settings())

    @property
    def table(self) -> "DataFrame":
        """A row for each trial, in the order that they were made."""
        return frame(self._rows, Row._fields)

    def _page(self) -> Page:
        slowest = max((row.seconds for row in self._rows if row.ran), default=1.0)
        rows: list[list[Cell]] = [
            [
                text.shortened(row.change, 80),
                text.duration(row.seconds) if row.ran else "",
                Bar(row.seconds / slowest, row.colour) if row.ran else "",
                f"{row.speedup:.2f}x" if row.ran else "",
                _score_change(row),
                text.megabytes(row.memory) if row.ran and row.memory >= 0 else "",
                "yes" if row.kept else "",
                text.shortened(row.note, 240),
            ]
            for row in self._rows
        ]
        columns = ["", "time", "", "speed-up", "score change", "memory", "kept", ""]
        table = Table("", columns, "lrlrrrll", rows)
        return Page(text.visible(self._verdict), [table], footnotes=self._footnotes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The time of each trial as a bar."""
        ax = plots.axes(ax, 1.2 + 0.36 * len(self._rows))
        for at, row in enumerate(self._rows):
            label, end = "did not run", 0.0
            if row.ran:
                ax.barh(at, end := row.seconds, 0.65, color=row.colour)
                moved = f", scores move {_score_change(row)}" if row.moved else ""
                label = f"{row.speedup:.2f}x{', kept' if row.kept else ''}{moved}"
            ax.annotate(label, (end, at), (5, 0), textcoords="offset points", va="center")
        plots.name_rows(ax, (row.change for row in self._rows), width=48)
        ax.set_xlim(0, 1.3 * max((row.seconds for row in self._rows if row.ran), default=1))
        ax.set_xlabel("seconds for a whole pass")
        ax.set_title("What each trial would take", loc="left")
        return ax


def _score_change(row: Row) -> str:
    unknown = math.isnan(row.score_change)
    return "" if unknown else text.percent(row.score_change) if row.moved else "none"
