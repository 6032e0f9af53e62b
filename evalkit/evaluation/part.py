"""One `evaluate` with a subset, a time limit, intervals or ids: from its draw to its result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.scores import Detailed
from evalkit.base.text import counted, duration
from evalkit.batches.walking import Path
from evalkit.evaluation.parts import intervals
from evalkit.evaluation.parts.drawing import Draw, Wanted
from evalkit.evaluation.parts.evidence import Samples, cases_of
from evalkit.evaluation.parts.jackknife import Estimate
from evalkit.evaluation.parts.projection import projected
from evalkit.evaluation.parts.score_trees import numbers_in
from evalkit.evaluation.parts.tally import Entry
from evalkit.evaluation.parts.wrappers import wrapped
from evalkit.evaluation.result import Result
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.report.profile import record_of

_OWN_POOL = "An AsyncEvaluator keeps no blocks. Pass the metrics themselves, with strategy="
_RANDOM_ORDER = "The samples were scored in a random order, for the time limit."
_INTERRUPTED = "The run was interrupted"


@dataclass(frozen=True)
class Part:
    wanted: Wanted
    draw: Draw
    is_timed: bool = True  # the profile is of all its batches

    def metrics(self, given: Any) -> Any:
        wanted = self.wanted
        if not isinstance(given, AsyncEvaluator):
            return wrapped(given, wanted.needs_intervals)
        if wanted.intervals or wanted.ids or wanted.groups:
            raise InputError(
                "intervals=, ids= and groups= need the metrics themselves, and no AsyncEvaluator."
            )
        return given

    def result(self, plain: Result, entries: dict[int, Entry], interrupted: bool) -> Result:
        """`plain` has the wrappers' scores, of the batches that it counts."""
        details: dict[Path, Detailed] = {}
        scores = unwrapped(plain.metrics, details)
        result = replace(plain, metrics=scores)
        growing = {owner[0] for owner, it in details.items() if it.collects}
        result = self._with_its_extent(result, interrupted, growing)
        entries = dict(sorted(entries.items())[: plain.batches])
        samples = Samples(entries, self.draw.unit == "batches")
        if not self.wanted.watches_samples:
            return result
        if interrupted or not details:
            none = Estimate(why_not=_INTERRUPTED if interrupted else _OWN_POOL)
            found, blocks = dict.fromkeys(numbers_in(scores), none), None
        else:
            found, blocks = intervals.estimates(samples, details)
        result = replace(result, _blocks=blocks)
        if self.wanted.needs_intervals:
            shaped, notes = intervals.shaped_like(scores, found), intervals.reasons(found)
            result = replace(result, intervals=shaped, notes=notes)
        if self.wanted.ids is not None:
            cases, lacking = cases_of(samples, details)
            result = replace(result, _cases=cases, notes=(*result.notes, *_no_column(lacking)))
        return result

    def _with_its_extent(self, result: Result, interrupted: bool, growing: set[str]) -> Result:
        draw, done, total = self.draw, result.batches, self.draw.total
        if draw.stream is not None and not interrupted:
            done, total = draw.stream.taken, draw.stream.read
        elif draw.plan is not None and draw.unit == "samples":
            done = sum(map(len, draw.plan[:done]))
        if not interrupted and total in (None, done):
            is_mixed = draw.unit == "samples" and self.wanted.time_limit is not None
            return replace(result, _about=_RANDOM_ORDER if is_mixed else "")
        amount = (
            f"{done:,} of {total:,} {draw.unit}" if total else counted(done, "batch", "batches")
        )
        how = "until Ctrl-C" if interrupted else f"drawn at random with seed {self.wanted.seed}"
        about, whole = f"This is a part: {amount}, {how}.", None
        if self.is_timed and draw.total and 0 < done < draw.total:  # of a stream, all was read
            whole = projected(record_of(result.profile), draw.total / done, growing)
            about += f" The whole would take about {duration(whole)}."
        return replace(result, complete=False, projected_seconds=whole, _about=about)


def unwrapped(score: Any, details: dict[Path, Detailed], path: Path = ()) -> Any:
    """The plain scores. `details` gets the rest, by the path to each metric."""
    if isinstance(score, Detailed):
        details[path] = score
        return score.score
    if type(score) is not dict:
        return score
    return {key: unwrapped(it, details, (*path, str(key))) for key, it in score.items()}


def _no_column(names: list[str]) -> Iterator[str]:
    if names:
        yield (
            f"result.cases has no column for {', '.join(names)}. Columns come from the built-in "
            "metrics, and from a Mean whose function gives a value for each sample."
        )
