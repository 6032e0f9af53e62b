"""`scaling`: how each phase grows with each size of the job."""

import statistics
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.base.progress import Progress
from evalkit.evaluation.result import Result
from evalkit.report.profile import Profile
from evalkit.trials.profiling import profiling
from evalkit.trials.views.scaling import Measurement, Scaling


def scaling(
    run: Callable[..., Any],
    /,
    *,
    repeats: int = 1,
    progress: bool | None = None,
    **sizes: Iterable[float],
) -> Scaling:
    """Profile `run(**sizes)`, varying one size at a time while the others stay at their smallest.

    If `run` returns a `Result` or a `Profile`, that is used, so its own set-up is left out.
    """
    values = {name: _checked(name, given) for name, given in sizes.items()}
    if not callable(run) or not any(len(options) > 1 for options in values.values()):
        raise InputError(
            "scaling() needs a function and a size with at least two values, as in "
            "scaling(run, train=[1000, 2000, 4000], dev=[100, 200, 400])."
        )
    smallest = {name: options[0] for name, options in values.items()}
    larger = [{**smallest, name: size} for name in values for size in values[name][1:]]
    points = [smallest, *larger]
    turns = [0, *list(range(len(points))) * whole_number("repeats", repeats)]
    ledgers: list[list[dict[str, float]]] = [[] for _ in points]
    with Progress("scaling", len(turns), "run", progress) as bar:
        for turn, at in enumerate(turns):
            bar.reach(turn, ", ".join(f"{name}={size}" for name, size in points[at].items()))
            with profiling() as profile:
                outcome = run(**points[at])
            own = outcome.profile if isinstance(outcome, Result) else outcome
            if turn:  # the first run only warms up
                ledgers[at].append((own if isinstance(own, Profile) else profile).seconds)
    return Scaling(tuple(map(_measurement, points, ledgers)))


def _checked(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) else [given]
    if not values or not all(isinstance(size, Real) and float(size) >= 0 for size in values):
        raise InputError(f"{name} must be a list of sizes, such as [100, 200, 400], not {given!r}.")
    return sorted(set(values))


def _measurement(sizes: dict[str, float], ledgers: list[dict[str, float]]) -> Measurement:
    phases = dict.fromkeys(phase for ledger in ledgers for phase in ledger)
    medians = {p: statistics.median(ledger.get(p, 0.0) for ledger in ledgers) for p in phases}
    return Measurement(sizes, medians)
