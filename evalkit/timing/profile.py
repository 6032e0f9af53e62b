"""`Profile`: the record of one run, and the ways to look at it."""

from typing import TYPE_CHECKING, Any

from evalkit.base.errors import InputError
from evalkit.base.files import StrPath, write_atomically
from evalkit.timing import storage
from evalkit.timing.record import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from evalkit.report.diff import Diff
    from evalkit.report.finding import Finding


class Profile:
    """Where the time of one run went. Show it in a notebook, or print it."""

    def __init__(self, record: Record | None = None) -> None:
        self._finished = record

    def _finish(self, record: Record) -> None:
        self._finished = record

    @property
    def _record(self) -> Record:
        if self._finished is None:
            raise InputError("This profile is still recording. Read it after the `with` block.")
        return self._finished

    @property
    def wall(self) -> float:
        """The length of the run, in seconds."""
        return self._record.wall

    @property
    def seconds(self) -> dict[str, float]:
        """The ledger: the calling thread's seconds in each phase. They sum to `wall`."""
        from evalkit.report.ledger import Ledger

        return Ledger(self._record).seconds

    @property
    def stages(self) -> dict[str, float]:
        """Seconds `before`, `in` and `after` the validation loop, and in `training`."""
        from evalkit.report.ledger import Ledger

        return Ledger(self._record).stages()

    @property
    def verdict(self) -> str:
        """The run in one sentence."""
        from evalkit.report.summary import Summary

        return Summary(self._record).verdict

    @property
    def findings(self) -> "list[Finding]":
        """What to change, with the most recoverable time first."""
        from evalkit.report.summary import Summary

        return Summary(self._record).findings

    def forecast(self, workers: int | None = None, *, cores: int | None = None) -> dict[str, float]:
        """The wall seconds that each strategy, and prefetching, would take.

        The profile must be of a serial run. It is for that run's machine, unless `cores` says
        how many another one has.
        """
        from evalkit.report.forecast import forecast

        return forecast(self._record, workers, cores)

    def diff(self, after: "Profile") -> "Diff":
        """How `after` differs from this profile, phase by phase."""
        from evalkit.report.diff import Diff

        return Diff(self._record, after._record)

    def summary(self) -> "DataFrame":
        """A row per phase, largest first."""
        from evalkit.report import frames

        return frames.summary(self._record)

    def spans(self) -> "DataFrame":
        """A row per span, on every lane."""
        from evalkit.report import frames

        return frames.spans(self._record)

    def hotspots(self) -> "DataFrame":
        """The lines of your code that the sampler blames, largest first."""
        from evalkit.report import frames

        return frames.hotspots(self._record)

    def lines(self) -> "DataFrame":
        """The lines of the functions given as `lines=`, largest first."""
        from evalkit.report import frames

        return frames.lines(self._record)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The ledger as bars."""
        from evalkit.report import plots

        return plots.ledger(self._record, ax)

    def plot_timeline(self, ax: "Axes | None" = None) -> "Axes":
        """A lane for each thread, worker, rank and GPU, on one time axis."""
        from evalkit.report import plots

        return plots.timeline(self._record, ax)

    def save(self, path: StrPath) -> None:
        """Write versioned JSON."""
        storage.save(self._record, path)

    @classmethod
    def load(cls, path: StrPath) -> "Profile":
        """Read what `save` wrote."""
        return cls(storage.load(path))

    def to_html(self, path: StrPath) -> None:
        """Write one self-contained page."""
        from evalkit.report import html

        write_atomically(path, html.page(self._record).encode())

    def to_trace(self, path: StrPath) -> None:
        """Write a Chrome trace, which Perfetto opens."""
        from evalkit.report import trace

        write_atomically(path, trace.encode(self._record))

    def __repr__(self) -> str:
        from evalkit.report import text

        return (
            text.plain(text.profile(self._finished)) if self._finished else "<Profile: recording>"
        )

    def __rich__(self) -> Any:
        from evalkit.report import text

        return text.profile(self._record)

    def _repr_html_(self) -> str | None:
        from evalkit.report import html

        return html.fragment(self._finished) if self._finished else None
