"""What `best_of` returns."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from evalkit.base.system.files import StrPath, write_atomically
from evalkit.base.text import counted, percent, shortened, visible
from evalkit.evaluation.result import Result
from evalkit.report.dataframes import frame
from evalkit.report.pictures.funnels import Funnel, Funnels
from evalkit.report.shown import Shown
from evalkit.report.table import Cell, Page, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

VERDICTS = ("best", "leads", "open", "tied", "worse", "diverged", "not scored")
_COLOURS = {"best": "#009E73", "leads": "#009E73", "tied": "#0072B2", "open": "#E69F00"}
_MOST_NAMED = 5


class Look(NamedTuple):
    """A candidate's score minus the winner's, on the samples that both had by then."""

    share: float
    difference: float
    margin: float

    @property
    def ends(self) -> tuple[float, float]:
        return self.difference - self.margin, self.difference + self.margin


class Place(NamedTuple):
    name: Any
    score: float
    share: float  # of the data, that the score is of
    verdict: str
    merit: float  # by which the places are ordered
    looks: list[Look]

    @property
    def last(self) -> Look:
        return self.looks[-1] if self.looks else Look(self.share, math.nan, math.nan)


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(Shown):
    """The candidates, with the best first.

    Attributes:
        results: By name. The best one's is of the whole data. Others may be of a part.
        complete: False after Ctrl-C.
        work: The samples that were scored, as a share of all the data for every candidate.
    """

    results: dict[Any, Result]
    complete: bool
    work: float
    _places: tuple[Place, ...]
    _monitor: str
    _within: float  # with the sign of a change for the better
    _remarks: tuple[str, ...]

    @property
    def best(self) -> Any:
        """The winner's name."""
        return self._places[0].name

    @property
    def tied(self) -> list[Any]:
        """The others that the samples do not show to be worse than it."""
        return [it.name for it in self._places if it.verdict in ("tied", "open")]

    @property
    def table(self) -> "DataFrame":
        """`score` is of that `share` of the data, so compare candidates by their `difference`.

        That is from the winner on the same samples. On the whole data it lies from `low` to `high`.
        """
        columns = ("candidate", "score", "share", "difference", "low", "high", "verdict")
        rows = [(*it[:3], it.last.difference, *it.last.ends, it.verdict) for it in self._places]
        return frame(rows, columns).set_index("candidate")

    def _verdict(self) -> str:
        first, total = self._places[0], counted(len(self._places), "candidate")
        name, score = shortened(first.name, 80), f"{shortened(self._monitor, 60)} {first.score:.4g}"
        if not self.complete:
            seen = f"on {percent(first.share)} of the data"
            sentences = [f"Stopped early. Of {total}, {name} leads, with {score} {seen}."]
        else:
            near = f", to within {abs(self._within):g}" if self._within else ""
            sentences = [f"{name} is the best of {total}{near}, with {score} on all the data."]
        if tied := self.tied:
            names = ", ".join(shortened(it, 80) for it in tied[:_MOST_NAMED])
            more = f" and {len(tied) - _MOST_NAMED} more" if tied[_MOST_NAMED:] else ""
            sentences.append(f"It could not be told apart from {names}{more}.")
        saved = f"saved {percent(1 - self.work)}" if self.work < 1 else "saved nothing"
        work = f"That took {percent(self.work)} of the work of scoring each in full"
        return " ".join([*sentences, f"{work}, and {saved}." if self.complete else f"{work}."])

    def _page(self) -> Page:
        rows: list[list[Cell]] = [
            [
                shortened(it.name, 60),
                f"{it.score:.4g}",
                percent(it.share),
                f"{it.last.difference:+.3g}" if at and not math.isnan(it.last.difference) else "",
                "{:+.3g} to {:+.3g}".format(*it.last.ends) if 0 < it.last.margin < math.inf else "",
                it.verdict,
            ]
            for at, it in enumerate(self._places)
        ]
        columns = ["candidate", "score", "of the data", "difference", "on all the data", "verdict"]
        note = "Compare by the difference, which is from the winner on the same samples."
        table = Table("", columns, "lrrrrl", rows)
        return Page(
            self._verdict(), [table], remark=visible(" ".join(self._remarks)), footnotes=[note]
        )

    def _funnels(self) -> Funnels:
        rows = [
            Funnel(
                str(it.name),
                [(look.difference, *look.ends) for look in it.looks] if at else [(0.0, 0.0, 0.0)],
                _COLOURS.get(it.verdict, "#8C8C8C"),
                f"{it.verdict}, {percent(it.share)}",
            )
            for at, it in enumerate(self._places)
        ]
        return Funnels(rows, self._within, f"{self._monitor}, minus the winner's")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A row for each candidate, with its interval in each round until it drops out."""
        return self._funnels().plot(ax)

    def to_html(self, path: StrPath) -> None:
        """Write one self-contained page, with the plot, the table and the winner's scores."""
        from evalkit.report import page

        best = self.results[self.best]._scores()
        best = best._replace(verdict=f"The scores of {shortened(self.best, 80)}")
        table = self._page()
        table = table._replace(tables=[it._replace(sorts=True) for it in table.tables])
        drawn = page.plain("ranking", table, {"scores": best}, self._funnels())
        write_atomically(path, drawn.encode())
