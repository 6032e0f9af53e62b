"""One `evaluate` with a subset, a time limit, intervals or ids: from its draw to its result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.scores import Detailed
from evalkit.base.text import duration
from evalkit.diagnosis.ledger import Ledger
from evalkit.experiments.parts import intervals
from evalkit.experiments.parts.drawing import Draw, Wanted
from evalkit.experiments.parts.evidence import blocks_of, cases_of
from evalkit.experiments.parts.jackknife import Estimate
from evalkit.experiments.parts.score_trees import numbers_in
from evalkit.experiments.parts.tally import Tally
from evalkit.experiments.parts.wrappers import wrapped
from evalkit.experiments.result import Result
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.report.profile import Profile, record_of
from evalkit.timing.phases import INTERVALS

_FIRST_BATCHES = "These are the first batches and no random draw, so the score may be biased"
_OWN_POOL = "An AsyncEvaluator keeps no blocks. Pass the metrics themselves, with strategy="
_REGROUPED = "The samples were regrouped at random, for the intervals."
_INTERRUPTED = "The run was interrupted"


@dataclass(frozen=True)
class Part:
    wanted: Wanted
    draw: Draw

    def metrics(self, given: Any) -> Any:
        wanted = self.wanted
        if not isinstance(given, AsyncEvaluator):
            blocks = self.draw.blocks if wanted.needs_blocks else None
            return wrapped(given, blocks, wanted.ids is not None)
        if wanted.intervals or wanted.ids:
            raise InputError(
                "intervals= and ids= need the metrics themselves, and no AsyncEvaluator."
            )
        return given

    def result(self, plain: Result, tally: Tally, interrupted: bool) -> Result:
        """`plain` has the wrappers' scores, of the batches that it counts."""
        detailed = {name: it for name, it in plain.metrics.items() if isinstance(it, Detailed)}
        scores = plain.metrics | {name: it.score for name, it in detailed.items()}
        entries = dict(sorted(tally.entries.items())[: plain.batches])
        result = self._with_its_extent(replace(plain, metrics=scores), tally, interrupted)
        if self.wanted.needs_blocks:
            why_not = _INTERRUPTED if interrupted else _OWN_POOL if not detailed else ""
            if why_not := why_not or _FIRST_BATCHES * (not result.complete and not self.draw.unit):
                blocks, found = None, dict.fromkeys(numbers_in(scores), Estimate(why_not=why_not))
            else:
                blocks = blocks_of(self.draw, entries, detailed)
                found = intervals.estimates(scores, blocks)
            shaped, notes = intervals.shaped_like(scores, found), intervals.reasons(found)
            result = replace(result, intervals=shaped, notes=notes, _blocks=blocks)
        if self.wanted.ids is not None:
            cases, lacking = cases_of(self.draw, entries, detailed)
            result = replace(result, _cases=cases, notes=(*result.notes, *_no_column(lacking)))
        return result

    def _with_its_extent(self, result: Result, tally: Tally, interrupted: bool) -> Result:
        draw, done = self.draw, result.batches
        if draw.plan is not None and draw.unit == "samples":
            done = sum(map(len, draw.plan[:done]))
        # A stream's length is only a hint, so what counts there is whether it was cut short.
        cut = tally.ran_out_of_time or (draw.first is not None and not draw.first.ran_out)
        if not interrupted and (done == draw.total or (draw.plan is None and not cut)):
            return replace(result, _about=_REGROUPED * (draw.unit == "samples"))
        amount = f"{done:,}{f' of {draw.total:,}' if draw.total else ''} {draw.unit or 'batches'}"
        how = f"drawn at random with seed {self.wanted.seed}" if draw.unit else "from the start"
        about, whole = f"This is a part: {amount}, {'until Ctrl-C' if interrupted else how}.", None
        if draw.total and 0 < done < draw.total:
            whole = _projected(result.profile, draw.total / done)
            about += f" The whole would take about {duration(whole)}."
        return replace(result, complete=False, projected_seconds=whole, _about=about)


def _projected(profile: Profile, scale: float) -> float:
    """For a plain `evaluate`, which works out no intervals."""
    ledger = Ledger(record_of(profile))
    once = min(profile.wall, ledger.stages()["before"] + ledger.seconds["compute"])
    return once - ledger.time_in(INTERVALS) + (profile.wall - once) * scale


def _no_column(names: list[str]) -> Iterator[str]:
    if names:
        yield (
            f"result.cases has no column for {', '.join(names)}. Columns come from the built-in "
            "metrics, and from a Mean whose function gives a value for each sample."
        )
