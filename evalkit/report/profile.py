"""`Profile`: the record of one run, and the ways to look at it.

The text and HTML views load on first use, as rich and jinja2 are slow to import.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from evalkit.base.errors import InputError
from evalkit.base.scores import Flat
from evalkit.base.system.files import StrPath
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding
from evalkit.diagnosis.forecast import forecast
from evalkit.diagnosis.ledger import Ledger
from evalkit.diagnosis.ranking import findings_of
from evalkit.diagnosis.verdict import verdict_of
from evalkit.report import dataframes, saving, trace
from evalkit.report.diff import Diff
from evalkit.report.pictures import plots
from evalkit.report.redaction import redacted
from evalkit.timing import storage
from evalkit.timing.record import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


class Profile:
    """Where the time of one run went. Show it in a notebook, or print it.

    The verdict's shares leave out training, imports, start-up and the profiler's own time, and the
    ledger's include them. In a very long run the shortest spans are folded into the totals, which
    stay exact. Tables and plots need the `notebooks` extra, and text and HTML do not.
    """

    def __init__(self, record: Record | None = None) -> None:
        self._finished = record and _to_keep(record)
        self._record_so_far: Callable[[], Record] | None = None

    @property
    def _record(self) -> Record:
        if self._finished is None:
            raise InputError(
                "This profile is still recording. Read it after the `with` block, "
                "or use snapshot()."
            )
        return self._finished

    @property
    def wall(self) -> float:
        """The length of the run, in seconds."""
        return self._record.wall

    @property
    def seconds(self) -> dict[str, float]:
        """The ledger: the calling thread's seconds in each phase. They sum to `wall`."""
        return Ledger(self._record).seconds

    @property
    def stages(self) -> dict[str, float]:
        """Seconds `before`, `in` and `after` the validation loop, and in `training`."""
        return Ledger(self._record).stages()

    @property
    def verdict(self) -> str:
        """What took the time, what to do, and what that wins."""
        run = Analysis(self._record)
        return verdict_of(run, findings_of(run))

    @property
    def findings(self) -> list[Finding]:
        """What to change, with the best first."""
        return findings_of(Analysis(self._record))

    @property
    def scores(self) -> dict[str, float]:
        """The scores that are one finite number, where evalkit computed them."""
        return Flat.of(self._record.scores)

    def snapshot(self) -> "Profile":
        """A Profile of the run so far. Any thread may call this while it is recording."""
        record_so_far = getattr(self, "_record_so_far", None)
        return Profile(record_so_far() if record_so_far else self._record)

    def forecast(self, workers: int | None = None, *, cores: int | None = None) -> dict[str, float]:
        """The wall seconds that each strategy, and prefetching, would take.

        The profile must be of a serial run. It is for that run's machine, unless `cores` says how
        many another one has. A metric without `merge` gets one worker, and so does any metric of an
        unedited loop. "process" includes the first start of workers, if there has been none. The
        figure for "gpu" is a guess, which is too hopeful for `SurfaceDistance`.
        """
        return forecast(self._record, workers, cores)

    def diff(self, after: "Profile") -> Diff:
        """How `after` differs from this profile, phase by phase."""
        return Diff(self._record, after._record)

    def summary(self) -> "DataFrame":
        """A row per phase, largest first."""
        return dataframes.summary(self._record)

    def spans(self) -> "DataFrame":
        """A row per span, on every lane."""
        return dataframes.spans(self._record)

    def tree(self) -> "DataFrame":
        """The call tree under each phase, through libraries and submodules."""
        return dataframes.tree(self._record)

    def batches(self) -> "DataFrame":
        """A row per batch, with its samples, its memory and its seconds in each phase."""
        return dataframes.batches(self._record)

    def hotspots(self) -> "DataFrame":
        """The lines of your code that the sampler blames, largest first."""
        return dataframes.hotspots(self._record)

    def lines(self) -> "DataFrame":
        """The lines of the functions given as `lines=`, largest first."""
        return dataframes.lines(self._record)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The ledger as bars."""
        return plots.ledger(self._record, ax)

    def plot_timeline(self, ax: "Axes | None" = None) -> "Axes":
        """A lane for each thread, worker, rank and GPU, on one time axis."""
        return plots.timeline(self._record, ax)

    def save(self, path: StrPath) -> None:
        """Write versioned JSON, with the verdict and the findings on top.

        Like every page and trace, it keeps the names of the script, its options, your code, phases
        and metrics, and short numbers. It leaves out other arguments, strings, comments, folders,
        error messages and the names of files that were read.
        """
        saving.write(path, self._record, saving.encoded(self._record))

    @classmethod
    def load(cls, path: StrPath) -> "Profile":
        """Read what `save` wrote."""
        return cls(storage.load(path))

    def to_html(self, path: StrPath) -> None:
        """Write one self-contained page."""
        from evalkit.report import page

        saving.write(path, self._record, page.report(self._record).encode())

    def to_trace(self, path: StrPath) -> None:
        """Write a Chrome trace, which Perfetto opens."""
        saving.write(path, self._record, trace.encode(self._record))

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


def _to_keep(record: Record) -> Record:
    """A notebook saves whatever it shows, tables and printed text too."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    return redacted(record) if hasattr(shell, "kernel") else record


def record_of(profile: Profile) -> Record:
    """For evalkit's other packages. A `Record` is not part of the public API."""
    return profile._record


def recording_profile(record_so_far: Callable[[], Record]) -> Profile:
    profile = Profile()
    profile._record_so_far = record_so_far
    return profile


def finish(profile: Profile, record: Record) -> None:
    """Give a profile that was still recording its record."""
    profile._finished, profile._record_so_far = _to_keep(record), None
