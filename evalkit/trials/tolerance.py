"""How far a user lets each score move."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.scores import numbers
from evalkit.base.text import shortened
from evalkit.trials.agreement import Tolerances, parts_of

Tolerance = float | Mapping[str, float] | None


def checked_tolerance(given: Any) -> dict[str | None, float]:
    shares = dict(given) if isinstance(given, Mapping) else {} if given is None else {None: given}
    if not all(isinstance(it, Real) and float(it) >= 0 for it in shares.values()):
        raise InputError(
            "tolerance must be relative, as 0.01 is, or a dict of such shares by the name of a "
            f"score, not {given!r}."
        )
    return {name: float(share) for name, share in shares.items()}


def check_names(tolerances: Tolerances, scores: Any) -> None:
    known = _names_in(scores, "")
    if unknown := [it for it in tolerances if it is not None and it not in known]:
        names = shortened(", ".join(known), 400)
        fix = f"The names are {names}." if known else "The score has no name, so give one number."
        raise InputError(f"tolerance names {unknown[0]!r}, and there is no such score. {fix}")


def _names_in(scores: Any, start: str) -> list[str]:
    parts = {} if isinstance(scores, list | tuple) and start else parts_of(scores) or {}
    names = {f"{start}{key}": it for key, it in parts.items()}
    return [it for name, part in names.items() for it in (name, *_names_in(part, f"{name}/"))]


def held_to(tolerances: Tolerances, scores: Mapping[str, Any]) -> dict[str, Any]:
    """The scores that a lower precision has to keep within their tolerance.

    A metric's counts and curves are bound to move with it, so they are left out, unless the
    metric has nothing else, or no tolerance.
    """

    def without_details(score: Any, name: str) -> Any:
        if not isinstance(score, Mapping):
            return score
        parts = {key: without_details(it, f"{name}/{key}") for key, it in score.items()}
        named = {key: it for key, it in parts.items() if f"{name}/{key}" in tolerances}
        singles = {key: it for key, it in parts.items() if _singles({key: it})}
        return (singles or parts) | named

    lenient = {it and it.partition("/")[0] for it in tolerances}
    return {
        name: without_details(it, name) if lenient & {None, name} else it
        for name, it in scores.items()
    }


def largest_change(before: Mapping[str, Any], after: Mapping[str, Any]) -> float:
    """Of the scores that are one number, as a share of the score. NaN if there are none."""
    new, changes = _singles(after), []
    for name, old in _singles(before).items():
        now = new.get(name, math.inf)
        is_same = old == now or (math.isnan(old) and math.isnan(now))
        change = 0.0 if is_same else abs(now - old) / max(abs(old), 1e-12)
        changes.append(math.inf if math.isnan(change) else change)
    return max(changes, default=math.nan)


def _singles(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(it) for name, it in numbers(scores) if not isinstance(it, Integral)}
