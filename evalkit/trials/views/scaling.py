"""The outcome of `scaling`: each phase as a fixed cost plus a cost for each unit of each size."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from evalkit.base.checks import require
from evalkit.base.errors import InputError
from evalkit.base.text import seconds, shortened
from evalkit.report.dataframes import frame
from evalkit.report.pictures import plots
from evalkit.report.pictures.palette import colour
from evalkit.report.shown import Shown
from evalkit.report.table import Cell, Page, Table

if TYPE_CHECKING:
    from pandas import DataFrame


class Measurement(NamedTuple):
    sizes: dict[str, float]
    seconds: dict[str, float]


class Fit(NamedTuple):
    phase: str
    fixed: float
    slopes: dict[str, float]
    grows_with: list[str]
    largest: float  # its seconds with every size at its largest


@dataclass(frozen=True, repr=False)
class Scaling(Shown):
    _measurements: tuple[Measurement, ...]  # the first has every size at its smallest

    @cached_property
    def _ranges(self) -> dict[str, tuple[float, float]]:
        first = self._measurements[0].sizes
        ranges = {n: (first[n], max(m.sizes[n] for m in self._measurements)) for n in first}
        return {name: (low, high) for name, (low, high) in ranges.items() if high > low}

    @cached_property
    def _fits(self) -> list[Fit]:
        from scipy.optimize import nnls

        ranges, points = self._ranges, self._measurements
        design = np.array([[1.0, *(m.sizes[n] / ranges[n][1] for n in ranges)] for m in points])
        longest = max(sum(m.seconds.values()) for m in points)
        fits = []
        for phase in dict.fromkeys(phase for m in points for phase in m.seconds):
            times = np.array([m.seconds.get(phase, 0.0) for m in points])
            fixed, *shares = nnls(design, times)[0].tolist()
            slopes = {
                name: share / ranges[name][1] for name, share in zip(ranges, shares, strict=True)
            }
            noise = max(0.01, 0.01 * longest, 0.2 * times.max())
            grows = [n for n, (low, high) in ranges.items() if slopes[n] * (high - low) > noise]
            if times.max() > 0:
                fits.append(Fit(phase, fixed, slopes, grows, fixed + sum(shares)))
        return sorted(fits, key=lambda fit: -fit.largest)

    @property
    def table(self) -> "DataFrame":
        """A row for each phase: `fixed` seconds, seconds `per_` unit of each size, `grows_with`."""
        rows = ((f.phase, f.fixed, *f.slopes.values(), tuple(f.grows_with)) for f in self._fits)
        columns = ["phase", "fixed", *(f"per_{name}" for name in self._ranges), "grows_with"]
        return frame(rows, columns).set_index("phase")

    @property
    def measurements(self) -> "DataFrame":
        """A row for each set of sizes that was run, with each phase's seconds."""
        return require("pandas").DataFrame([{**m.seconds, **m.sizes} for m in self._measurements])

    def _sentence(self, fit: Fit, leads: bool) -> str:
        others = " or ".join(name for name in self._ranges if name not in fit.grows_with)
        name = shortened(fit.phase, 40)
        if not fit.grows_with:
            fixed = f"{name} takes {seconds(fit.largest)} at any size"
            return f"{fixed}, so a smaller {others} will not help" if leads else fixed
        sentence = f"{name} grows with {' and '.join(fit.grows_with)}"
        if others:
            sentence += f" and not with {others}"
        if others and leads:
            sentence += f", so a smaller {others} set will not help"
        return sentence

    def _page(self) -> Page:
        total = sum(fit.largest for fit in self._fits)
        major = [fit for fit in self._fits if fit.largest >= 0.05 * total][:3]
        verdict = " ".join(self._sentence(fit, not at) + "." for at, fit in enumerate(major))
        rows: list[list[Cell]] = [
            [
                shortened(fit.phase, 40),
                seconds(fit.fixed),
                *(seconds(fit.slopes[name] * high) for name, (_, high) in self._ranges.items()),
                ", ".join(fit.grows_with) or "nothing",
            ]
            for fit in self._fits
        ]
        columns = [
            "phase",
            "fixed",
            *(f"+ {n}={high:g}" for n, (_, high) in self._ranges.items()),
            "grows with",
        ]
        table = Table("", columns, f"lr{'r' * len(self._ranges)}l", rows)
        return Page(
            verdict, [table], footnotes=["Straight-line fits: the plot shows how well they hold."]
        )

    def plot(self, ax: Any = None) -> Any:
        """A panel for each size, with the measurements and the fits. Returns the Axes."""
        if ax is None:
            options = {
                "sharey": True,
                "layout": "constrained",
                "figsize": (4 * len(self._ranges) + 1.5, 3.2),
            }
            ax = require("matplotlib.pyplot").subplots(1, len(self._ranges), **options)[1]
        panels = np.ravel(ax)
        if len(panels) != len(self._ranges):
            raise InputError(
                f"ax must hold {len(self._ranges)} Axes, one for each size that varies."
            )
        smallest, fits = self._measurements[0].sizes, self._fits[:6]
        for panel, (name, ends) in zip(panels, self._ranges.items(), strict=True):
            points = [m for m in self._measurements if {**m.sizes, name: ends[0]} == smallest]
            lines = []
            for fit in fits:
                base = fit.fixed + sum(s * smallest[n] for n, s in fit.slopes.items() if n != name)
                lines += panel.plot(
                    ends, [base + fit.slopes[name] * end for end in ends], color=colour(fit.phase)
                )
                times = [m.seconds.get(fit.phase, 0.0) for m in points]
                panel.plot([m.sizes[name] for m in points], times, "o", color=colour(fit.phase))
            held = ", ".join(f"{n}={smallest[n]:g}" for n in self._ranges if n != name)
            plots.axes(panel, 0).set_xlabel(
                f"{name} (with {held})" if held else name, parse_math=False
            )
        for panel in panels:
            panel.set_ylim(bottom=0)
        panels[0].set_ylabel("seconds")
        panels[0].set_title("How each phase grows", loc="left")
        plots.legend(panels[-1], lines, (shortened(fit.phase, 28) for fit in fits))
        return ax
