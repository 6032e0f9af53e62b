"""`tune`: checks its arguments, runs the search, and says what came of it."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from evalkit.base.checks import duration, one_of, relative_tolerance, whole_number
from evalkit.base.errors import InputError
from evalkit.base.progress import Progress
from evalkit.base.random_state import fixed_seed
from evalkit.data.rebuilding import why_not
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.evaluate import check_job
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies.strategy import checked_strategy
from evalkit.trials.tuning.baseline import measure_baseline
from evalkit.trials.tuning.contest import Contest
from evalkit.trials.tuning.outcome import outcome_of
from evalkit.trials.tuning.samples import Samples
from evalkit.trials.tuning.search import Search, Vary
from evalkit.trials.tuning.trials import SETTINGS, OutOfTime, Runner, settings_of
from evalkit.trials.views.tuning import Tuning

_NAMES = (*SETTINGS, "prefetch", "strategy")


def tune(
    model: Any,
    loader: Iterable[Any],
    metrics: Metrics,
    *,
    vary: Iterable[str] | Mapping[str, Iterable[Any] | None] | None = None,
    tolerance: float | None = None,
    seconds: float = 60,
    length: Callable[[Any], Any] | None = None,
    predict: Callable[[Any, Any], Any] | None = None,
    truth: Callable[[Any], Any] | None = None,
    count: Callable[[Any], int] | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Find faster options for `evaluate`, by trying them on a random part of the data.

    Args:
        vary: What may change: fields of `Settings`, "prefetch" and "strategy". By default it is
            whatever the profile makes promising, other than "compile". A dict gives the values.
        tolerance: How far a score may move, as a share of it. Without it, only changes that give
            the same outputs and scores are kept, and lower precision is only shown.
        seconds: How long it may take. After Ctrl-C it gives the best so far.
        length: `sample -> length`, to sort by. Tensors, lists and mappings of them need none.
        predict, truth, count: As for `evaluate`.
    """
    check_job(model, loader, predict)
    _check(loader, metrics, tolerance, seconds, length)
    steps = Steps(predict, truth, count)
    began, ending = time.monotonic(), ""
    with fixed_seed(), Progress("tune", round(seconds), "s", progress) as bar:
        runner = Runner(model, metrics, steps, samples := Samples(loader))
        wanted = _checked_vary(vary, samples)
        contest = Contest(runner, tolerance, seconds - (time.monotonic() - began))
        search = Search(contest, wanted, asked=vary is not None)
        runner.on_batch = lambda: bar.reach(min(int(time.monotonic() - began), round(seconds)))
        contest.on_trial = lambda trial: bar.reach(int(time.monotonic() - began), trial.name)
        padding = None
        try:
            can_split = samples.can_rebatch and wanted.get("batch_size", []) is None
            contest.on_trial(contest.baseline)
            measure_baseline(runner, contest.baseline, seconds, can_split)
            if (padding := samples.fixed_padding()) is None:
                samples.measure_lengths(length, seconds / 20)
            with contextlib.suppress(OutOfTime):
                search.run()
            contest.confirm()
        except OutOfTime:
            ending = "There was no time to confirm it."
        except KeyboardInterrupt:
            ending = "Ctrl-C stopped the search, so that is not confirmed."
    return outcome_of(contest, steps, ending, search.step, padding)


def _check(loader: Any, metrics: Any, tolerance: Any, seconds: Any, length: Any) -> None:
    if isinstance(loader, Iterator):
        raise InputError(
            "The batches are a one-shot iterator, which the first trial would use up. Pass the "
            "DataLoader itself."
        )
    if isinstance(metrics, AsyncEvaluator):
        raise InputError("tune() chooses the strategy. Pass the metrics, not an AsyncEvaluator.")
    relative_tolerance(tolerance)
    if not duration("seconds", seconds):
        raise InputError(f"seconds must be more than 0, not {seconds!r}.")
    if length is not None and not callable(length):
        raise InputError(f"length must be a function of one sample, not {length!r}.")


def _checked_vary(vary: Any, samples: Samples) -> Vary:
    if vary is None:
        return {name: None for name in _NAMES if name != "compile"}
    if not isinstance(vary, Iterable):
        raise InputError(f"vary must be a list of names, such as ['batch_size'], not {vary!r}.")
    names = [vary] if isinstance(vary, str) else list(vary)
    checked = {}
    for name in (one_of("Each name in vary", it, _NAMES) for it in names):
        kind = name if name == "loader_workers" else "sort_by"
        if name in SETTINGS[:3] and (reason := why_not(kind, samples.loader)):
            raise InputError(f"{name} cannot be tuned. {reason}")
        values = vary[name] if isinstance(vary, Mapping) else None
        checked[name] = None if values is None else _checked_values(name, values)
    return checked


def _checked_values(name: str, values: Any) -> list[Any]:
    if name == "sort_by":
        raise InputError("Pass the function to sort by as length=, and give 'sort_by' no values.")
    values = list(values) if isinstance(values, Iterable) and type(values) is not str else [values]
    for value in values:
        settings_of({name: value})
        if name == "prefetch":
            whole_number(name, value, 0)
        elif name == "strategy":
            checked_strategy(value, None)
    return values
