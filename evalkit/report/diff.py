"""Two profiles, phase by phase."""

from typing import TYPE_CHECKING, NamedTuple

from evalkit.base.text import counted, seconds, shortened, visible
from evalkit.diagnosis.ledger import OUTSIDE_THE_LOOP, Ledger
from evalkit.report.dataframes import frame
from evalkit.report.shown import Shown
from evalkit.report.table import Cell, Page, Table
from evalkit.timing.record import UNACCOUNTED, Record

if TYPE_CHECKING:
    from pandas import DataFrame

_NOISE_SHARE, _NOISE_SECONDS = 0.02, 0.01
_TOTAL = "(wall)"


class _Sizes(NamedTuple):
    """Of two runs that did different amounts of work."""

    unit: str
    before: int
    after: int
    growth: float  # of the loop's time, that more or less data explains


class _Row(NamedTuple):
    before: float
    after: float
    expected: float  # what `before` would have been on the second run's data
    each: tuple[float, float] | None = None  # in the loop, for a sample or a batch

    @property
    def change(self) -> float:
        return self.after - self.expected


class Diff(Shown):
    def __init__(self, before: Record, after: Record) -> None:
        self._machines = before.machine, after.machine
        old, new = Ledger(before), Ledger(after)
        self._sizes, self._counts = _sizes(old, new), _counts_in_words(old, new)
        rows = {phase: _row(phase, old, new, self._sizes) for phase in old.seconds | new.seconds}
        ordered = sorted(rows.items(), key=lambda item: -abs(item[1].change))
        self._phases = {phase: row for phase, row in ordered if row.before or row.after}
        extra = sum(row.expected - row.before for row in rows.values())
        each = [row.each for row in rows.values() if row.each]
        both = (sum(it[0] for it in each), sum(it[1] for it in each)) if each else None
        total = _Row(before.wall, after.wall, before.wall + extra, both)
        self._rows = {**self._phases, _TOTAL: total}

    @property
    def table(self) -> "DataFrame":
        """Seconds before and after, and the change, with the largest change first.

        If the runs had different amounts of data, two more columns have the loop's seconds for
        each sample, or for each batch where the samples are not known.
        """
        rows = [
            [phase, it.before, it.after, it.after - it.before] for phase, it in self._rows.items()
        ]
        columns = ["phase", "before", "after", "change"]
        if self._sizes:
            columns += [f"before_per_{self._sizes.unit}", f"after_per_{self._sizes.unit}"]
            for cells, row in zip(rows, self._rows.values(), strict=True):
                cells += row.each or [float("nan")] * 2
        return frame(rows, columns).set_index("phase")

    def regressions(self, percent: float) -> list[str]:
        """The rows that grew by over `percent`, and by over 2% of the wall time and 10 ms.

        Growth that comes from more data in a pass does not count. That from more passes does.
        """
        noise = max(_NOISE_SECONDS, _NOISE_SHARE * self._rows[_TOTAL].expected)
        return [
            phase
            for phase, row in self._rows.items()
            if row.change > max(noise, row.expected * percent / 100)
        ]

    def _verdict(self) -> str:
        total = self._rows[_TOTAL]
        sentences = [f"The run went from {seconds(total.before)} to {seconds(total.after)}."]
        if self._counts:
            sentences.append(self._counts)
        if self._sizes and total.each:
            was, now = map(_small, total.each)
            sentences.append(f"For each {self._sizes.unit}, the loop went from {was} to {now}.")
        for phase, row in list(self._phases.items())[:1]:
            lead = "On equal data, the" if self._sizes and self._sizes.growth != 1 else "The"
            sentences.append(
                f"{lead} largest change is in {shortened(phase, 40)}, by {_signed(row.change)}."
            )
        return " ".join(sentences)

    def _page(self) -> Page:
        rows: list[list[Cell]] = [
            [
                shortened(phase, 40),
                seconds(row.before),
                seconds(row.after),
                " to ".join(map(_small, row.each or ())),
                _signed(row.change),
                f"{row.change / row.expected:+.0%}" if row.expected else "new",
            ]
            for phase, row in self._rows.items()
        ]
        first, second = (f"{m.gpu or m.cpu} with {m.cores} cores" for m in self._machines)
        differ = visible(f"The machines differ: {first}, and {second}.")
        notes = [differ] if first != second else []
        each = f"per {self._sizes.unit}" if self._sizes else ""
        if self._sizes and self._sizes.growth != 1:
            notes.append(
                "The change is from what the first run would have taken on the second one's data. "
                "Set-up and warm-up are not scaled."
            )
        table = Table("", ["phase", "before", "after", each, "change", ""], "lrrrrr", rows)
        return Page(self._verdict(), [table], footnotes=notes)


def _sizes(old: Ledger, new: Ledger) -> _Sizes | None:
    """The same samples in batches of another size are the same work."""
    by_sample = old.samples and new.samples
    before, after = (it.samples if by_sample else it.batches for it in (old, new))
    if not (before and after) or before == after:
        return None
    in_all = after / before
    in_a_pass = in_all * _passes(old) / _passes(new)
    return _Sizes("sample" if by_sample else "batch", before, after, min(in_all, max(in_a_pass, 1)))


def _passes(ledger: Ledger) -> int:
    return max(1, len(ledger.record.passes))


def allowed_growth(old: Ledger, new: Ledger) -> float:
    """Of the loop's time. More data in a pass explains some, and more passes explain none."""
    return sizes.growth if (sizes := _sizes(old, new)) else 1.0


def size_of_a_pass(ledger: Ledger) -> float:
    return (ledger.samples or ledger.batches) / _passes(ledger)


def page_of(diff: Diff) -> Page:
    return diff._page()


def _counts_in_words(old: Ledger, new: Ledger) -> str:
    known = old.samples and new.samples
    first, second = (
        (f"{counted(it.samples, 'sample')} in " if known else "")
        + counted(it.batches, "batch", "batches")
        + (
            f" over {counted(_passes(it), 'pass', 'passes')}"
            if _passes(old) != _passes(new)
            else ""
        )
        for it in (old, new)
    )
    differ = old.batches and new.batches and first != second
    return f"The first had {first}, and the second {second}." if differ else ""


def _row(phase: str, old: Ledger, new: Ledger, sizes: _Sizes | None) -> _Row:
    before, after = old.seconds.get(phase, 0.0), new.seconds.get(phase, 0.0)
    if sizes is None:
        return _Row(before, after, before)
    ratio = sizes.growth
    if phase == "compute":  # it may be a fixed cost or grow with the data, so both are allowed
        low, high = sorted((before, before * ratio))
        return _Row(before, after, min(max(after, low), high))
    was, now = _in_the_loop(phase, old), _in_the_loop(phase, new)
    each = (was / sizes.before, now / sizes.after) if was or now else None
    return _Row(before, after, before + was * (ratio - 1), each)


def _in_the_loop(phase: str, ledger: Ledger) -> float:
    """The seconds that grow with the data."""
    if phase in OUTSIDE_THE_LOOP or ledger.loop is None:
        return 0.0
    if phase == UNACCOUNTED:
        timed = (it for it in ledger.seconds if it not in (UNACCOUNTED, *OUTSIDE_THE_LOOP))
        rest = ledger.stages()["in"] - sum(ledger.seconds_in_loop(it) for it in timed)
        return min(max(rest, 0.0), ledger.seconds[UNACCOUNTED])
    return max(0.0, ledger.seconds_in_loop(phase) - ledger.warm_up(phase))


def _signed(change: float) -> str:
    return ("+" if change >= 1e-6 else "") + seconds(change)


def _small(value: float) -> str:
    return seconds(value) if value >= 0.0995 else f"{value * 1e3:.3g} ms"
