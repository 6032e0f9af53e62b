"""The gate's check of each score."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.text import shortened
from evalkit.cli.gate.runs import Check, Run
from evalkit.diagnosis.ledger import Ledger
from evalkit.report.diff import size_of_a_pass

_FALSE_ALARMS = 0.05  # for all scores together
_ROUNDING = 2e-5  # of a float32 score


def checks(before: list[Run], after: list[Run]) -> Iterator[Check]:
    names = [
        it
        for it in before[0].scores
        if all(math.isfinite(run.scores.get(it, math.nan)) for run in before)
    ]
    for name in before[0].unjudged:
        yield Check(shortened(name, 60), basis="not judged, as it is no single number")
    if not names:
        return
    gaps: dict[str, Any] = {}
    if all(run.result for run in (*before, *after)):
        from evalkit.evaluation.regressions import paired_gaps

        try:
            gaps, *_ = [paired_gaps(it.result, before[0].result) for it in (*after, *before[1:])]
        except InputError as error:
            yield Check("scores", failure=str(error))
            return
    elif len({size_of_a_pass(Ledger(it.record)) for it in (*before, *after)}) > 1:
        yield Check("scores", basis="not judged, as the runs had different amounts of data")
        return
    signs = {name: it for run in (*before, *after) for name, it in run.directions.items() if it}
    for name in names:
        old, new = ([run.scores.get(name, math.nan) for run in it] for it in (before, after))
        chance = _FALSE_ALARMS / len(names)
        yield _of_a_score(shortened(name, 60), old, new, signs.get(name, 0), gaps.get(name), chance)


def _of_a_score(
    name: str, old: list[float], new: list[float], sign: int, gap: Any, chance: float
) -> Check:
    was = statistics.fmean(old)
    if not all(map(math.isfinite, new)):
        return Check(name, f"{was:.4g}", "none", failure=f"{name} is missing or not finite.")
    now, chance = statistics.fmean(new), chance if sign else chance / 2
    allowed = {"rounding": _ROUNDING * abs(was), "the runs' noise": _noise(old, new, chance)}
    if gap is not None and math.isfinite(margin := gap.margin(chance)):
        allowed["the paired test"] = margin
    basis, most = max(allowed.items(), key=lambda it: it[1])
    check = Check(
        name, f"{was:.4g}", f"{now:.4g}", f"{now - was:+.3g}", f"{basis} allows {most:.2g}"
    )
    if sign * (now - was) < -most:
        return check._replace(failure=f"{name} is worse: {now:.4g} against {was:.4g}.")
    if not sign and abs(now - was) > most:
        return check._replace(
            failure=f"{name} went from {was:.4g} to {now:.4g}, and its metric does not say which "
            "is better. Set its higher_is_better."
        )
    return check


def _noise(old: Sequence[float], new: Sequence[float], chance: float) -> float:
    """How far the sides may differ by chance. A change that is unsteady gets no room for that."""
    if len(old) < 2:
        return 0.0
    from scipy import special

    error = statistics.stdev(old) * math.sqrt(1 / len(old) + 1 / len(new))
    return float(-special.stdtrit(len(old) - 1, chance) * error)
