"""What `evaluate` returns."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from evalkit.base.errors import InputError
from evalkit.base.scores import Flat, headline, name_of, singles
from evalkit.base.system.files import StrPath, write_atomically
from evalkit.base.text import counted, visible
from evalkit.changes.change import in_words
from evalkit.changes.settings import Settings, changes_in
from evalkit.evaluation import result_pages, result_storage
from evalkit.evaluation.parts import case_pages
from evalkit.evaluation.parts.evidence import Blocks, Cases
from evalkit.evaluation.parts.versus import versus
from evalkit.evaluation.parts.versus_view import Versus
from evalkit.metrics.names import directions
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.peeking import Snapshot
from evalkit.report.dataframes import frame
from evalkit.report.profile import Profile, record_of
from evalkit.report.table import Page

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Result:
    """The scores of one run, and its profile.

    Attributes:
        metrics: What each metric's `compute` gave, by name. `scores` has the single numbers.
        complete: False if only a part of the data was scored.
        projected_seconds: For a part, how long the whole would take without intervals. It is too
            high if a batch takes under a millisecond, or the part under a second.
        intervals: The shape of `metrics`, with a 95% `(low, high)` for each number. Both are NaN
            for a count, and where an interval would mislead. `notes` then says why.

    An interval is the uncertainty from having only these samples, so it does not vanish for the
    whole dataset. It comes from a jackknife with Student's t, which leaves out in turn:
    - each sample or group, for a score that is a mean over samples or tokens;
    - blocks of samples, for the built-in metrics' other scores;
    - whole batches, for any other mergeable metric, and for a `Mean` with one number for each
      batch. Batches that are few or sorted give no interval, so give a loss `reduction="none"`.

    A metric without `merge` gets no interval.
    """

    metrics: dict[str, Any]
    samples: int | None
    batches: int
    profile: Profile
    # The metrics that work in float64 throughout.
    _exact: frozenset[str] = field(default=frozenset(), compare=False)
    settings: Settings = Settings()  # noqa: RUF009  (it is frozen)
    complete: bool = True
    projected_seconds: float | None = None
    intervals: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    _about: str = ""  # which samples were scored
    _blocks: Blocks | None = field(default=None, compare=False)
    _cases: Cases | None = field(default=None, compare=False)
    # By the name of a score: 1 if higher is better, and -1 if lower is.
    _directions: dict[str, int] | None = field(default=None, compare=False)

    @property
    def scores(self) -> dict[str, float]:
        """Every single number, by the name that `monitor`, `versus` and the loggers use.

        A key follows its metric's name after a slash, unless it repeats that name. So
        `{"dice": Dice(3)}` gives "dice" and "dice/iou".
        """
        return Flat.of(self.metrics)

    @property
    def cases(self) -> "DataFrame":
        """A row for each sample, in the data's order: its `id`, any `group`, and its values.

        It needs `ids`. The values come from the built-in metrics, and from a `Mean` with a value
        for each sample. A column that two metrics have is named "metric/column". For a stream, or a
        loader with persistent workers or its own `__iter__`, the order is the run's.
        """
        if (cases := self._cases) is None:
            raise InputError(
                "This result has no cases. Pass evaluate() a function that gives a batch's ids, "
                "as in ids=lambda batch: batch['name']."
            )
        names = {"id": cases.ids} | ({"group": cases.groups} if cases.groups else {})
        rows = list(zip(*names.values(), *cases.columns.values(), strict=True))
        return frame(rows, (*names, *cases.columns))

    def versus(self, other: "Result") -> Versus:
        """This result's scores minus the other's, paired by sample, with a verdict.

        Both need `intervals=True`, the same part, or `ids`. A score that is known only for whole
        batches needs the same batches in both. The verdict is about the first score only.
        """
        if not isinstance(other, Result):
            raise InputError(f"versus() needs another result, not a {type(other).__name__}.")
        return versus(self, other)

    def save(self, path: StrPath) -> None:
        """Write versioned JSON."""
        result_storage.save(self, path)

    @staticmethod
    def load(path: StrPath) -> "Result":
        """Read what `save` wrote. Tensors and arrays come back as numbers and lists."""
        return Result(**result_storage.load(path))

    def to_html(self, path: StrPath) -> None:
        """Write one self-contained page, with the scores, the worst cases and the profile."""
        from evalkit.report import page

        scores = self._scores()
        first = {"scores": scores._replace(footnotes=[self._heading(), *scores.footnotes])}
        if self._cases:
            first["cases"] = case_pages.worst(self._cases, self._directions or {}, self.scores)
        write_atomically(path, page.report(record_of(self.profile), first).encode())

    def _heading(self) -> str:
        samples = "" if self.samples is None else f"{counted(self.samples, 'sample')} in "
        scores = headline(self.metrics, most=8) or ", ".join(self.metrics) or "no score"
        changes = f"; {in_words(changed)}" if (changed := changes_in(self.settings)) else ""
        counts = f"{samples}{counted(self.batches, 'batch', 'batches')}{changes}"
        return visible(f"{'' if self.complete else 'partial: '}{scores} ({counts})")

    def _scores(self) -> Page:
        return result_pages.scores(
            self.metrics, self.intervals, self._about, self.notes, self.complete
        )

    @property
    def _has_more_to_say(self) -> bool:
        return bool(self.intervals or self._about or self.notes)

    def __repr__(self) -> str:
        from evalkit.report import text

        scores = (
            f"{text.plain(text.Rendering(self._scores()))}\n\n" if self._has_more_to_say else ""
        )
        return f"{self._heading()}\n{scores}{self.profile!r}"

    def __rich__(self) -> Any:
        from evalkit.report import text

        if not self._has_more_to_say:
            return text.profile(record_of(self.profile), heading=self._heading())
        return text.Group(text.Rendering(self._scores(), self._heading()), "", self.profile)

    def _repr_html_(self) -> str:
        from evalkit.report import html

        if not self._has_more_to_say:
            return html.fragment(record_of(self.profile), heading=self._heading())
        return html.render(self._scores(), self._heading()) + html.fragment(record_of(self.profile))


def exact_metrics(result: Result) -> frozenset[str]:
    return result._exact


def result_of(
    final: Snapshot, profile: Profile, metrics: MetricSet, settings: Settings, complete: bool = True
) -> Result:
    counts, signs = (final.samples, final.batches), directions(metrics.templates, final.metrics)
    return Result(
        final.metrics, *counts, profile, metrics.exact, settings, complete, _directions=signs
    )


def interval_ends(result: Result) -> dict[str, float]:
    """For a logger: "name_low" and "name_high" of each score that has an interval."""
    pairs = (
        (name_of(path), result_pages.interval_at(result.intervals, path))
        for path, _ in singles(result.metrics)
    )
    return {
        f"{name}_{side}": end
        for name, pair in pairs
        for side, end in zip(("low", "high"), pair or (), strict=False)
        if not math.isnan(end)
    }
