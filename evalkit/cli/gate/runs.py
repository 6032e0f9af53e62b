"""The saved runs of one side: profiles or results, in a file, a folder or a pattern."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.base.errors import InputError
from evalkit.base.system.files import absolute, read_text
from evalkit.base.system.outputs import kind_of_edited
from evalkit.report.profile import Profile, record_of
from evalkit.report.saving import saw_validation
from evalkit.timing.record import Record
from evalkit.timing.storage import MAX_BYTES


class Run(NamedTuple):
    name: str
    record: Record
    scores: dict[str, float]  # without counts
    directions: dict[str, int]
    result: Any = None
    unjudged: Sequence[str] = ()  # the metrics that give no score

    @property
    def fault(self) -> str:
        """Why it cannot stand for a validation."""
        if self.record.ended_by:
            return f"{self.name} is of a run that ended with {self.record.ended_by}."
        if self.record.is_snapshot:
            return f"{self.name} is of a run that had not ended, as when it is killed."
        return "" if saw_validation(self.record) else f"{self.name} is of a run with no validation."


class Check(NamedTuple):
    what: str
    before: str = ""
    after: str = ""
    change: str = ""
    basis: str = ""  # on which it was judged
    failure: str = ""  # in a sentence


def runs_in(given: str) -> list[Run]:
    if (path := absolute(given)).is_dir():
        names = sorted(str(Path(given, it.name)) for it in path.glob("*.json*"))
    else:
        is_pattern = not path.exists() and glob.escape(given) != given
        names = sorted(glob.glob(str(Path(given).expanduser()))) if is_pattern else [given]
    if not names:
        raise InputError(f"There is no saved run in {given}. Check the path.")
    return list(map(_run, names))


def _run(name: str) -> Run:
    if kind_of_edited(read_text(name, MAX_BYTES).encode()) != "result":
        profile = Profile.load(name)
        signs = (record := record_of(profile)).directions
        scores = {k: it for k, it in profile.scores.items() if k in signs or not it.is_integer()}
        return Run(name, record, scores, signs)
    from evalkit.evaluation.regressions import directions_in
    from evalkit.evaluation.result import Result

    result = Result.load(name)
    scores = {name: it for name, it in result.scores.items() if isinstance(it, float)}
    others = [it for it in result.metrics if not any(f"{k}/".startswith(f"{it}/") for k in scores)]
    return Run(name, record_of(result.profile), scores, directions_in(result), result, others)
