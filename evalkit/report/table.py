"""A table that the terminal and HTML can both draw."""

from collections.abc import Sequence
from typing import NamedTuple

from evalkit.diagnosis.places import Place

_MOST_SCORES = 100


class Bar(NamedTuple):
    share: float
    colour: str


Cell = str | Bar


class Table(NamedTuple):
    title: str
    columns: list[str]
    kinds: str  # a letter for each column: l(eft), r(ight) or c(ode)
    rows: list[list[Cell]]
    heat: Sequence[float] = ()  # from 0 to 1, for each row
    sorts: bool = False  # on a page of its own, by a click on a column
    places: Sequence[Place | None] = ()  # on the timeline, for each row

    @property
    def is_wide(self) -> bool:
        """Too wide for a phone. Words can wrap, and numbers cannot."""
        letters = words = 0
        for at, (name, kind) in enumerate(zip(self.columns, self.kinds, strict=True)):
            texts = [it for row in self.rows if isinstance(it := row[at], str) and it]
            if kind == "r":
                letters += max(map(len, [*texts, *name.split()]), default=0)
            elif texts and (at or kind == "c"):
                words += 1
        return words > 1 or len(self.columns) > 7 or letters + 8 * words > 32

    def without_empty_columns(self) -> "Table":
        keep = [at for at in range(len(self.columns)) if any(row[at] for row in self.rows)]
        return self._replace(
            columns=[self.columns[at] for at in keep],
            kinds="".join(self.kinds[at] for at in keep),
            rows=[[row[at] for at in keep] for row in self.rows],
        )


class Page(NamedTuple):
    """Everything that one view shows, in the order that it is shown."""

    verdict: str
    tables: Sequence[Table]
    advice: Sequence[tuple[str, str]] = ()  # what can be won, and how
    remark: str = ""
    footnotes: Sequence[str] = ()


def scores_page(columns: list[str], rows: list[list[Cell]]) -> Page:
    """Each row is a name and its numbers."""
    table = Table("", columns, "l".ljust(len(columns), "r"), rows[:_MOST_SCORES])
    hidden = len(rows) - _MOST_SCORES
    more = [f"{hidden:,} more scores are not shown."] if hidden > 0 else []
    return Page("Scores", [table] if rows else [], footnotes=more)
