"""Intervals that narrow from round to round, for matplotlib and for a page."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from evalkit.base.text import shortened
from evalkit.report.pictures import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Funnel(NamedTuple):
    name: str
    rounds: list[tuple[float, float, float]]  # the value, and the low and high ends
    colour: str
    label: str


class Band(NamedTuple):
    """From 0 to 1 across the picture, and down its row."""

    left: float
    right: float
    top: float
    height: float
    opacity: float


class Funnels:
    """The axis is linear near 0, and logarithmic further out."""

    title = "Each interval, round by round from the top, until the candidate drops out"

    def __init__(self, rows: list[Funnel], mark: float, axis: str) -> None:
        self.rows, self.mark = [it._replace(name=shortened(it.name, 60)) for it in rows], mark
        self.axis = shortened(axis, 90) + (" (dashed: within)" if mark else "")
        last = [abs(it) for row in rows for ends in row.rounds[-1:] for it in ends]
        sizes = [it for it in (*last, abs(mark)) if 0 < it < math.inf] or [1.0]
        self._unit = 10 ** math.floor(math.log10(max(min(sizes), max(sizes) / 300)))
        every = [it for row in rows for ends in row.rounds for it in ends if math.isfinite(it)]
        reach = 3 * max(sizes)  # the first rounds' intervals may be far wider than anything else
        every += [mark, -self._unit, self._unit]
        ends = max(min(every), -reach), min(max(every), reach)
        self._low, self._high = (
            self._bent(it) + more for it, more in zip(ends, (-0.4, 0.4), strict=True)
        )

    def _bent(self, value: float) -> float:
        return math.asinh(value / self._unit)

    def place(self, value: float) -> float:
        return min(1.0, max(0.0, (self._bent(value) - self._low) / (self._high - self._low)))

    def ticks(self) -> list[tuple[float, str]]:
        powers = [sign * self._unit * 10**power for power in range(1, 5) for sign in (-1, 1)]
        inside = [it for it in powers if 0 < self.place(it) < 1] or [-self._unit, self._unit]
        return [
            (self.place(it), f"{it:+g}" if it else "0")
            for it in (0, *inside)
            if 0 < self.place(it) < 1
        ]

    def bands(self, row: Funnel) -> Iterator[Band]:
        count = len(row.rounds)
        for at, (value, low, high) in enumerate(row.rounds):
            if not math.isnan(value):
                top, height = 0.1 + 0.8 * at / count, 0.8 / count
                yield Band(
                    self.place(low), self.place(high), top, height, 0.25 + 0.5 * (at + 1) / count
                )

    def dot(self, row: Funnel) -> float | None:
        return (
            None
            if not row.rounds or math.isnan(row.rounds[-1][0])
            else self.place(row.rounds[-1][0])
        )

    def plot(self, ax: "Axes | None") -> "Axes":
        ax = plots.axes(ax, 1.5 + 0.27 * len(self.rows), 9.0)
        for at, row in enumerate(self.rows):
            for left, right, top, height, opacity in self.bands(row):
                style = {"color": row.colour, "alpha": opacity, "linewidth": 0}
                ax.barh(at - 0.5 + top, right - left, height, left, align="edge", **style)  # type: ignore[arg-type]
            if (dot := self.dot(row)) is not None:
                ax.plot(dot, at, "o", color=row.colour, markersize=5, markeredgecolor="white")
            place = ax.get_yaxis_transform()
            ax.annotate(
                row.label, (1, at), (6, 0), place, "offset points", va="center", color=row.colour
            )
        ax.axvline(self.place(0), color="#555555", linewidth=1)
        if self.mark:
            ax.axvline(self.place(self.mark), color="#555555", linewidth=1, linestyle="--")
        plots.name_rows(ax, (row.name for row in self.rows))
        ax.set_xlim(0, 1)
        ax.set_xticks(*zip(*self.ticks(), strict=True))
        ax.set_xlabel(self.axis, parse_math=False)
        ax.set_title(self.title, loc="left", fontsize=11)
        return ax
