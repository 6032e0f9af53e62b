"""The gate's check of validation's time.

A busy machine only ever adds time. So of several runs, each batch counts at its quickest.

Only validation's own time is judged: its loops, and the metrics' set-up and `compute`. Other code
around a loop counts if it is in the function that calls the model, in a known metric, or in a
function that is named like one. To count the rest, put it under `timed.compute`. More data in a
pass explains a longer loop, and more passes do not.
"""

from typing import Any

import numpy as np

from evalkit.base.text import seconds
from evalkit.cli.gate.runs import Check, Run
from evalkit.diagnosis.ledger import Ledger
from evalkit.diagnosis.own_time import own_time
from evalkit.report.diff import allowed_growth

_NOISE_SECONDS = 0.01


def check(before: list[Run], after: list[Run], threshold: float | None) -> Check:
    fewest = min(len(before), len(after))
    (old, old_scale), (new, new_scale) = (_parts(it, before[0]) for it in (before, after))
    was, now = _quickest(old, fewest), _quickest(new, fewest)
    ratio = now / was
    found = Check(
        "validation's time", seconds(was * old_scale), seconds(now * new_scale), f"{ratio - 1:+.0%}"
    )
    if threshold is None:
        return found._replace(basis="no --threshold")
    noise = _noise(old, fewest)
    basis = f"{threshold:g}% is allowed" + (f", and noise is {noise:.0%}" if len(old) > 1 else "")
    is_slower = ratio - 1 > max(threshold / 100, noise) and (now - was) * new_scale > _NOISE_SECONDS
    return found._replace(
        basis=basis, failure=f"Validation is {ratio - 1:.0%} slower." if is_slower else ""
    )


def _quickest(parts: Any, fewest: int) -> float:
    """A side with more runs gets no more luck from that: this is the best of `fewest` for both."""
    return float(np.quantile(parts, 1 / (fewest + 1), axis=0, method="weibull").sum())


def _noise(parts: Any, fewest: int) -> float:
    """What the baseline owes to its luckiest run, or else what its slowest runs would say."""
    others = [np.delete(parts, at, 0) for at in range(len(parts))] if len(parts) > 1 else [parts]
    slowest, usual = parts[np.argsort(parts.sum(1))[-fewest:]], _quickest(parts, fewest)
    luck = max(_quickest(it, fewest) for it in others) / usual - 1
    return max(luck, _quickest(slowest, fewest) / usual - 1)


def _parts(runs: list[Run], first: Run) -> tuple[Any, float]:
    """For each run, its batches' times and the rest, as shares of what `first` would have taken on
    its data. Also that time itself, on average.
    """
    reference = Ledger(first.record)
    then, rows, expected = own_time(reference), [], []
    for run in runs:
        now, growth = own_time(ledger := Ledger(run.record)), allowed_growth(reference, ledger)
        low, high = sorted((then.after, then.after * growth))  # `compute` may or may not grow
        expected.append(
            max(1e-6, then.fixed + then.in_loop * growth + min(max(now.after, low), high))
        )
        table: Any = run.record.batches.rows if run.record.batches else ()
        each = np.array([*(table["end"] - table["start"] + 1)] if len(table) else [1], float)
        parts = [*each / each.sum() * (now.total - now.after), now.after + 1e-9]
        rows.append(np.array(parts) / expected[-1])
    are_alike = len({len(it) for it in rows}) == 1
    return np.array(rows if are_alike else [[it.sum()] for it in rows]), float(np.mean(expected))
