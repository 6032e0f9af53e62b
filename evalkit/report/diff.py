"""Two profiles, phase by phase."""

from typing import TYPE_CHECKING

from evalkit.base.text import seconds, shortened, visible
from evalkit.diagnosis.ledger import Ledger
from evalkit.report.dataframes import frame
from evalkit.report.shown import Shown
from evalkit.report.table import Cell, Page, Table
from evalkit.timing.record import Record

if TYPE_CHECKING:
    from pandas import DataFrame

_NOISE_SHARE, _NOISE_SECONDS = 0.02, 0.01
_TOTAL = "(wall)"


class Diff(Shown):
    def __init__(self, before: Record, after: Record) -> None:
        self._machines = before.machine, after.machine
        old, new = Ledger(before).seconds, Ledger(after).seconds
        pairs = {phase: (old.get(phase, 0.0), new.get(phase, 0.0)) for phase in old | new}
        ordered = sorted(pairs.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
        self._phases = {phase: pair for phase, pair in ordered if any(pair)}
        self._rows = {**self._phases, _TOTAL: (before.wall, after.wall)}

    @property
    def table(self) -> "DataFrame":
        """Seconds before and after, and the change, with the largest change first."""
        rows = ((phase, old, new, new - old) for phase, (old, new) in self._rows.items())
        return frame(rows, ["phase", "before", "after", "change"]).set_index("phase")

    def regressions(self, percent: float) -> list[str]:
        """The rows that grew by over `percent`, and by over 2% of the wall time and 10 ms."""
        noise = max(_NOISE_SECONDS, _NOISE_SHARE * self._rows[_TOTAL][0])
        return [
            p for p, (old, new) in self._rows.items() if new - old > max(noise, old * percent / 100)
        ]

    def _page(self) -> Page:
        old, new = self._rows[_TOTAL]
        verdict = f"The run went from {seconds(old)} to {seconds(new)}"
        for phase, (was, now) in list(self._phases.items())[:1]:
            verdict += f". The largest change is in {shortened(phase, 40)}, by {_signed(now - was)}"
        rows: list[list[Cell]] = [
            [
                shortened(p, 40),
                seconds(a),
                seconds(b),
                _signed(b - a),
                f"{b / a - 1:+.0%}" if a else "new",
            ]
            for p, (a, b) in self._rows.items()
        ]
        first, second = (f"{m.gpu or m.cpu} with {m.cores} cores" for m in self._machines)
        notes = [visible(f"The machines differ: {first}, and {second}.")] * (first != second)
        table = Table("", ["phase", "before", "after", "change", ""], "lrrrr", rows)
        return Page(verdict + ".", [table], footnotes=notes)


def _signed(change: float) -> str:
    return "+" * (change >= 1e-6) + seconds(change)
