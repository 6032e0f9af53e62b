"""The outcome of `compare` and `compare_strategies`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from evalkit.base.text import seconds, shortened
from evalkit.report.dataframes import frame
from evalkit.report.pictures import plots
from evalkit.report.pictures.palette import colour
from evalkit.report.profile import Profile
from evalkit.report.shown import Shown
from evalkit.report.table import Bar, Cell, Page, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

TOLERATED = "within the tolerance"  # begins the note of a variant whose scores have moved


class Variant(NamedTuple):
    variant: str
    seconds: float = math.nan  # the median of the warm runs
    spread: float = math.nan  # the slowest of them less the fastest
    speedup: float = math.nan  # over the first variant; NaN unless the scores agree
    agrees: bool | None = None
    startup: float = math.nan  # what the first, cold run took beyond a warm one
    forecast: float = math.nan
    note: str = ""


@dataclass(frozen=True, repr=False)
class Comparison(Shown):
    _variants: tuple[Variant, ...]
    _best: Variant
    profiles: dict[str, Profile]  # the last one of each variant that returned a `Result`
    scores: dict[str, Any]
    _timings: tuple[str, ...] = ()  # keys among the scores that were not compared

    @property
    def table(self) -> "DataFrame":
        """A row for each variant."""
        return frame(self._variants, Variant._fields).set_index("variant")

    @property
    def best(self) -> str:
        """The fastest variant with the same scores, or the first if none is clearly faster."""
        return self._best.variant

    def _verdict(self) -> str:
        first, best = self._variants[0], self._best
        name, baseline = (f"'{shortened(it.variant, 40)}'" for it in (best, first))
        if not first.agrees:
            return f"The scores of {baseline} change from run to run, so nothing can be compared."
        wrong = ", ".join(
            f"'{shortened(v.variant, 40)}'" for v in self._variants if v.agrees is False
        )
        caveat = f" {wrong} gave different scores." if wrong else ""
        if best is not first:
            scores = f"scores {TOLERATED}" if best.note.startswith(TOLERATED) else "the same scores"
            return (
                f"{name} is {best.speedup:.1f} times as fast as {baseline}, with {scores}. "
                f"It takes {seconds(best.seconds)} against {seconds(first.seconds)}.{caveat}"
            )
        stay = "stay serial" if first.variant == "serial" else "keep it"
        return f"Nothing with the same scores is clearly faster than {baseline}, so {stay}.{caveat}"

    def _colour(self, variant: Variant) -> str:
        """Green for the best, grey for the others that agree, and red for other scores."""
        if variant is self._best and variant.agrees:
            return colour("accumulate")
        return colour("unaccounted" if variant.agrees else "compute")

    def _page(self) -> Page:
        slowest = max(v.seconds for v in self._variants if v.agrees is not None) or 1.0
        rows: list[list[Cell]] = [
            [
                shortened(v.variant, 40),
                seconds(v.seconds),
                "" if v.agrees is None else Bar(v.seconds / slowest, self._colour(v)),
                seconds(v.spread),
                f"{v.speedup:.2f}x" if v.agrees else "",
                {True: "yes", False: "NO", None: ""}[v.agrees],
                seconds(v.forecast),
                seconds(v.startup),
                "skipped" if v.agrees is None else shortened(v.note, 160),
            ]
            for v in self._variants
        ]
        columns = ["", "time", "", "spread", "speed-up", "agrees", "forecast", "start-up", ""]
        note = (
            "Time is the median of the warm runs, spread is their slowest less their fastest, "
            "and start-up is what the first run took on top."
        )
        reasons = {v.note.removeprefix("skipped: ") for v in self._variants if v.agrees is None}
        skipped = " ".join(f"Skipped: {shortened(reason, 300)}" for reason in sorted(reasons))
        table = Table("", columns, "lrlrrrrrl", rows)
        timings = f"These look like timings, and were not compared: {', '.join(self._timings)}."
        notes = [note, shortened(timings, 400)] if self._timings else [note]
        return Page(self._verdict(), [table], remark=skipped, footnotes=notes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Measured times as bars with their spread, and the forecast beside them."""
        variants = self._variants
        ax = plots.axes(ax, 1.2 + 0.42 * len(variants))
        right = 0.0
        for at, v in enumerate(variants):
            if v.agrees is None:
                ax.annotate("skipped", (0, at), (4, 0), textcoords="offset points", va="center")
                continue
            ax.barh(at, v.seconds, 0.65, color=self._colour(v), xerr=v.spread / 2, capsize=3)
            end = max(v.seconds + v.spread / 2, v.forecast if v.forecast > 0 else 0.0)
            label = f"{seconds(v.seconds)}, " + (
                f"{v.speedup:.2f}x" if v.agrees else "different scores"
            )
            ax.annotate(label, (end, at), (8, 0), textcoords="offset points", va="center")
            right = max(right, end)
        forecasts = [v.forecast for v in variants]
        if any(value > 0 for value in forecasts):
            style = {"color": colour("data"), "markeredgecolor": "black", "zorder": 3}
            plots.legend(ax, ax.plot(forecasts, range(len(variants)), "D", **style), ["forecast"])  # type: ignore[arg-type]
        plots.name_rows(ax, (v.variant for v in variants))
        ax.set_xlim(0, 1.32 * right or 1)
        ax.set_xlabel("seconds (median and spread of the warm runs)")
        ax.set_title("Time for the same job", loc="left")
        return ax
