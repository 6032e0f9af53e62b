"""`compare` and `compare_strategies`: speed counts only once the scores agree."""

import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalkit.base import clock
from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import InputError, UnavailableError
from evalkit.base.progress import Progress
from evalkit.base.scores import headline
from evalkit.base.text import shortened
from evalkit.batches.packing import copy_array, pack
from evalkit.diagnosis.forecast import is_serial
from evalkit.evaluation import histories
from evalkit.evaluation.evaluate import evaluate
from evalkit.evaluation.result import Result, exact_metrics
from evalkit.metrics.contract import looks_like_a_metric
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies import strategy as known
from evalkit.report.profile import Profile, record_of
from evalkit.trials.agreement import FLOAT32, Difference, Tolerances, parts_of, worst_difference
from evalkit.trials.race import Gain, in_turns
from evalkit.trials.tolerance import Tolerance, check_names, checked_tolerance
from evalkit.trials.views.comparison import TOLERATED, Comparison, Variant

_TIMING = re.compile(
    r"(^|[_/. -])(runtime|time|seconds|secs?|ms|elapsed|duration|latency|throughput|fps"
    r"|per[_ ](second|sec|s))$",
    re.IGNORECASE,
)
_SCORE = re.compile(
    r"(^|[_/. -])(loss|err(or)?|mae|r?mse|mape|acc(uracy)?|f1|score)[_/. -]", re.IGNORECASE
)


def compare(
    variants: Mapping[str, Callable[[], Any]],
    *,
    repeats: int = 3,
    tolerance: Tolerance = None,
    progress: bool | None = None,
) -> Comparison:
    """Time functions that return scores, or a `Result`, against the first of them.

    Each runs once to warm up and then `repeats` times, in turns, so that a drift in the machine's
    speed falls on all alike. Scores agree if they differ by no more than float32's rounding,
    or than the relative `tolerance`, which may be a dict by the scores' names.

    Integers must be equal, unless `tolerance` names them. Keys that are named like timings, such as
    Trainer's `eval_runtime`, are not compared unless it names them. A variant's spread is its
    slowest run less its fastest.
    """
    if (
        not isinstance(variants, Mapping)
        or not variants
        or not all(map(callable, variants.values()))
    ):
        raise InputError(
            "compare() needs functions by name, as in {'before': run_a, 'after': run_b}. "
            "Pass them without calling them."
        )
    given = checked_tolerance(tolerance)

    def tolerances(reference: Any) -> Tolerances:
        """Any float may be a sum of float32 outputs, which round differently in other batches."""
        check_names(given, reference.metrics if isinstance(reference, Result) else reference)
        return given | {None: max(given.get(None, 0.0), FLOAT32)}

    return _compare(variants, repeats, progress, tolerances, named=[it for it in given if it])


def compare_strategies(
    model: Any,
    batches: Iterable[Any],
    metrics: Metrics,
    *,
    strategies: Iterable[str] | None = None,
    repeats: int = 3,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """`evaluate` under each strategy, against `serial`. Other `options` go to `evaluate`."""
    if isinstance(batches, Iterator):
        raise InputError(
            "The batches are a one-shot iterator, which the first run would use up. Pass the "
            "DataLoader itself, or list(batches)."
        )
    if isinstance(metrics, AsyncEvaluator) or "strategy" in options:
        raise InputError(
            "compare_strategies() takes neither strategy= nor an AsyncEvaluator. Pass a dict of "
            "metrics, and strategies=[...]."
        )
    names = [strategies] if isinstance(strategies, str) else strategies or known.fixed_strategies()

    def run(strategy: str) -> Result:
        with histories.ignored():
            return evaluate(model, batches, metrics, strategy=strategy, progress=False, **options)

    variants = {
        name: functools.partial(
            run, strategy=one_of("Each of strategies", name, known.strategies())
        )
        for name in ("serial", *names)
    }
    return _compare(variants, repeats, progress, _tolerances, workers=options.get("workers"))


def _tolerances(reference: Result) -> Tolerances:
    """Any other metric may sum float32 behind a Python float."""
    return {name: FLOAT32 for name in reference.metrics if name not in exact_metrics(reference)}


@dataclass
class _Runs:
    times: list[float] = field(default_factory=list)  # the first is cold
    worst: Difference = field(default=Difference())
    profiles: list[Profile] = field(default_factory=list)
    scores: Any = None
    skipped: str = ""


def _compare(
    variants: Mapping[str, Callable[[], Any]],
    repeats: int,
    progress: bool | None,
    tolerances: Callable[[Any], Tolerances],
    *,
    named: Collection[str] = (),  # scores that are compared, even if they look like timings
    workers: int | None = None,
) -> Comparison:
    runs, rounds = {name: _Runs() for name in variants}, whole_number("repeats", repeats) + 1
    first, turns, timings = next(iter(runs.values())), itertools.count(), set[str]()
    reference: Any = None
    allowed: Tolerances = {}

    def run(name: str) -> None:
        nonlocal reference, allowed
        so_far = headline(reference) if isinstance(reference, Mapping) else ""
        bar.reach(next(turns), f"{name} {so_far}")
        if (mine := runs[name]).skipped:
            return
        try:
            began, outcome = clock.now(), variants[name]()
        except UnavailableError as error:
            if mine is first:
                raise
            mine.skipped = str(error)
            return
        mine.times.append(clock.now() - began)
        if isinstance(outcome, Result):
            mine.profiles.append(outcome.profile)
            scores = mine.scores = outcome.metrics
        else:
            mine.scores, scores = outcome, scores_in(repr(name), outcome, named, timings)
        if reference is None:  # copied, in case later runs return the same object with new values
            reference, allowed = pack(scores).map(copy_array).unpack(), tolerances(outcome)
        difference = worst_difference(reference, scores, allowed)
        mine.worst = max(mine.worst, difference, key=lambda it: it.severity)

    with Progress("compare", rounds * len(runs), "run", progress) as bar:
        list(itertools.islice(in_turns(*(functools.partial(run, it) for it in runs)), rounds))
    forecast = _forecast(first.profiles[1:], workers)
    excuse = TOLERATED if max(allowed.values(), default=0) > FLOAT32 else "rounding"
    rows = [
        _variant(str(n), it, first, forecast.get(n, math.nan), excuse) for n, it in runs.items()
    ]
    faster = (
        row
        for row, mine in zip(rows, runs.values(), strict=True)
        if rows[0].agrees and row.agrees and Gain.of(first.times[1:], mine.times[1:]).is_clear
    )
    best = min(faster, key=lambda row: row.seconds, default=rows[0])
    profiles = {name: mine.profiles[-1] for name, mine in runs.items() if mine.profiles}
    all_scores = {name: mine.scores for name, mine in runs.items() if not mine.skipped}
    return Comparison(tuple(rows), best, profiles, all_scores, tuple(sorted(timings)))


def scores_in(name: str, outcome: Any, named: Collection[str], timings: set[str]) -> Any:
    try:
        scores = _without_timings(outcome, named, timings)
    except RecursionError:
        raise InputError(
            f"{name} returned objects that refer to each other. Return only its scores."
        ) from None
    values = list(_values_in(scores))
    if all(it is None for it in values):
        raise InputError(
            f"{name} returned {shortened(repr(outcome), 80)}, which has no score. Return its "
            "scores, so they can be checked."
        )
    if any(looks_like_a_metric(it) and not parts_of(it) for it in values):
        raise InputError(f"{name} returned a metric. Return what its compute() gives.")
    return scores


def _values_in(scores: Any) -> Iterator[Any]:
    if isinstance(scores, Mapping):
        scores = [it for key, it in scores.items() if key != "epoch"]
    if isinstance(scores, list | tuple):
        yield from itertools.chain.from_iterable(map(_values_in, scores))
    else:
        yield scores


def _without_timings(scores: Any, named: Collection[str], left_out: set[str]) -> Any:
    """Frameworks return speeds beside scores, such as `eval_samples_per_second`."""
    if type(scores) in (list, tuple):
        return [_without_timings(value, named, left_out) for value in scores]
    if isinstance(scores, list | tuple) or not (parts := parts_of(scores)):
        return scores
    timings = {key for key in parts if _TIMING.search(str(key)) and not _SCORE.search(str(key))}
    timings -= {key for key in timings for it in named if f"/{it}".endswith(f"/{key}")}
    left_out.update(map(str, timings))
    return {k: _without_timings(v, named, left_out) for k, v in parts.items() if k not in timings}


def _forecast(profiles: list[Profile], workers: int | None) -> dict[str, float]:
    """The median over the runs, like the times that it is shown beside."""
    each = [profile.forecast(workers) for profile in profiles if is_serial(record_of(profile))]
    return {name: statistics.median(it[name] for it in each) for name in (each[0] if each else ())}


def _variant(name: str, runs: _Runs, first: _Runs, forecast: float, excuse: str) -> Variant:
    if runs.skipped:
        return Variant(name, note=f"skipped: {runs.skipped}")
    cold, *warm = runs.times
    seconds, worst = statistics.median(warm), runs.worst
    note = ""
    if not worst.allowed:
        what = "the scores change from run to run" if runs is first else "the scores differ"
        note = f"{what}: {worst.where or 'the value'} is {worst.detail}"
    elif worst.size > 1e-9:
        note = f"{excuse}: {worst.where or 'the value'} differs by {worst.size:.1e}"
    return Variant(
        name,
        seconds=seconds,
        spread=max(warm) - min(warm),
        speedup=statistics.median(first.times[1:]) / seconds if worst.allowed else math.nan,
        agrees=worst.allowed,
        startup=max(0.0, cold - seconds),
        forecast=forecast,
        note=note,
    )
