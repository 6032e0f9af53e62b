"""`tune`: checks its arguments, shares out its time, and leaves no trace."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from evalkit.base import clock
from evalkit.base.checks import duration, one_of
from evalkit.base.errors import InputError
from evalkit.base.progress import Progress
from evalkit.base.random_state import fixed_seed
from evalkit.base.text import duration as in_words
from evalkit.changes.change import Alters, catalog, changes_for
from evalkit.changes.state import SavedState
from evalkit.data.rebuilding import opened, why_no_plan
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.evaluate import check_job
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import Metrics
from evalkit.pool.strategies.strategy import checked_strategy
from evalkit.trials.tolerance import Tolerance, checked_tolerance
from evalkit.trials.tuning.function import USUAL, FunctionTuner
from evalkit.trials.tuning.outcome import Outcome
from evalkit.trials.tuning.runs import OutOfTime, Runner, Trial
from evalkit.trials.tuning.samples import Samples
from evalkit.trials.tuning.search import Search, Vary
from evalkit.trials.tuning.whole import Whole
from evalkit.trials.views.tuning import Tuning

_SEARCH_SECONDS = 60.0
_FEWEST_RUNS = 15  # that a search without a limit has time for, however slow a batch is
_MARGIN = 1.25  # on the time that is set aside for all of the data


def tune(
    model: Any,
    loader: Iterable[Any] | None = None,
    metrics: Metrics | None = None,
    *,
    vary: Iterable[str] | Mapping[str, Iterable[Any] | None] | None = None,
    tolerance: Tolerance = None,
    seconds: float | None = None,
    length: Callable[[Any], Any] | None = None,
    predict: Callable[[Any, Any], Any] | None = None,
    truth: Callable[[Any], Any] | None = None,
    count: Callable[[Any], int] | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Find faster options for `evaluate` on a few batches, and check them on all of the data.

    `tune(validate)` takes a function without arguments that returns scores. It calls that several
    times, and finds `settings` for `faster` that keep the scores and the random state. It sorts
    samples only if `vary` names "sort_by". Some calls get `1 - x` for each output `x`, so that an
    untrained model cannot hide a change. Your function may print those scores.

    Args:
        vary: What may change: fields of `Settings`, "prefetch" and "strategy". By default it is
            whatever the profile makes promising, other than "compile". A dict gives the values.
        tolerance: How far a score may move, as a share of it, or a dict of shares by the scores'
            names, beside which the others must stay. Without it, only changes that give the same
            outputs and scores are kept, so a model in 16 bits may need one for any new batch size.
            In `tune(validate)` it excuses only a lower precision.
        seconds: How long it may take in all. By default it searches for up to a minute, or longer
            if batches take seconds. Then a whole pass runs with the changes, and without. If that
            check does not fit, or Ctrl-C stops it, nothing is kept.
        length: `sample -> length`, to sort by. Tensors, lists and mappings of them need none.
        predict, truth, count: As for `evaluate`. `tuned.options` holds them too.

    Naming "compile" has a lasting effect: torch turns off the argument checks of
    `torch.distributions` on its first use of the compiler.
    """
    if loader is None or metrics is None:
        _check_function(model, [loader, metrics, length, predict, truth, count], seconds)
        wanted = _checked_vary(USUAL if vary is None else vary, None)
        return FunctionTuner(model, wanted, checked_tolerance(tolerance), seconds).tuning(progress)
    check_job(model, loader, predict)
    _check(loader, metrics, seconds, length)
    tolerances, steps = checked_tolerance(tolerance), Steps(predict, truth, count)
    inner, began = opened(loader).loader, clock.now()
    wanted, budget = _checked_vary(vary, inner), seconds or _SEARCH_SECONDS
    with (
        SavedState(model, predict, truth, count, length, metrics, inner) as state,
        fixed_seed(),
        Progress("tune", round(seconds) if seconds else None, "s", progress) as bar,
    ):
        if not (samples := Samples(loader, budget / 20)).total:
            raise InputError("There are no batches to tune on. Check that the loader has data.")
        runner = Runner(model, metrics, steps, samples)
        search = Search(runner, wanted, vary is not None, budget)
        schedule = _Schedule(search, Whole(runner, search.baseline, state), began, seconds)
        runner.on_batch = lambda: bar.reach(int(clock.now() - began))
        search.on_trial = lambda trial: bar.reach(int(clock.now() - began), trial.name)
        kept, unchecked, padding, interrupted = search.baseline, "", None, False
        try:
            if (padding := samples.fixed_padding()) is None:
                samples.measure_lengths(length)
            search.start(tolerances)
            kept = schedule.run()
        except OutOfTime:
            needed = in_words(schedule.whole.cost(search.best))
            takes = f"That takes about {needed}, so" if samples.is_counted else "To allow for that,"
            unchecked = f"{takes} leave out seconds=, or raise it."
        except KeyboardInterrupt:
            unchecked, interrupted = "Ctrl-C stopped it before that.", True
        samples.close()
    return Outcome(search, schedule.whole, kept, interrupted).tuning(unchecked, padding)


class _Schedule:
    """Searches, and confirms the best trial. If that fails, the search goes on without it."""

    def __init__(self, search: Search, whole: Whole, began: float, seconds: float | None) -> None:
        self._search, self.whole, self._seconds = search, whole, seconds
        self._end = began + (seconds or _SEARCH_SECONDS)
        search.deadline = self._end_of_the_search

    def _end_of_the_search(self) -> float:
        """A limit has to leave time for all of the data, where that can fit."""
        search, seconds = self._search, self._seconds
        if seconds is None or self.whole.seconds(search.baseline) > seconds:
            return self._end
        return self._end - min(_MARGIN * self.whole.cost(search.best), 0.7 * seconds)

    def run(self) -> Trial:
        search, runner = self._search, self._search.runner
        if self._seconds is None:
            self._end = max(self._end, clock.now() + _FEWEST_RUNS * search.baseline.last.wall)
        while True:
            with contextlib.suppress(OutOfTime):
                search.run()
            if (best := search.best) is search.baseline:
                return best
            began = clock.now()
            runner.deadline = math.inf if self._seconds is None else self._end
            if runner.samples.is_counted and began + self.whole.cost(best) > runner.deadline:
                raise OutOfTime
            with search.trying(best):
                self.whole.confirm(best, search.checks, (self._end - began) / _MARGIN)
                return best
            if self._seconds is None:
                self._end = max(self._end, began + _SEARCH_SECONDS / 2) + clock.now() - began


def _check_function(validate: Any, others: list[Any], seconds: Any) -> None:
    if (
        not callable(validate)
        or isinstance(validate, torch.nn.Module)
        or any(it is not None for it in others)
    ):
        raise InputError(
            "Call tune(model, loader, metrics), or tune(validate) with a function that takes no "
            "arguments and returns scores. Pass the function without calling it."
        )
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        raise InputError(
            "Each rank would call the function a different number of times. Tune in one process, "
            "and hand tuned.settings to the ranks."
        )
    _check(None, None, seconds, None)


def _check(loader: Any, metrics: Any, seconds: Any, length: Any) -> None:
    if isinstance(loader, Iterator):
        raise InputError(
            "The batches are a one-shot iterator, which the first trial would use up. Pass the "
            "DataLoader itself."
        )
    if isinstance(metrics, AsyncEvaluator):
        raise InputError("tune() chooses the strategy. Pass the metrics, not an AsyncEvaluator.")
    if duration("seconds", seconds) == 0:
        raise InputError(f"seconds must be more than 0, not {seconds!r}.")
    if length is not None and not callable(length):
        raise InputError(f"length must be a function of one sample, not {length!r}.")


def _checked_vary(vary: Any, loader: Any) -> Vary:
    """Without a loader, it is for a function."""
    every = catalog().items()
    kinds = {
        name: it for name, it in every if (it.is_setting if loader is None else it.can_be_tuned)
    }
    if vary is None:
        return {name: None for name, kind in kinds.items() if kind.is_usual}
    if not isinstance(vary, Iterable):
        raise InputError(f"vary must be a list of names, such as ['batch_size'], not {vary!r}.")
    checked = {}
    for name in [vary] if isinstance(vary, str) else vary:
        kind = kinds[one_of("Each name in vary", name, kinds)]
        regroups = kind.alters is Alters.BATCHES
        reason = why_no_plan(loader) if regroups else kind.why_not(loader)
        if reason and loader is not None:
            raise InputError(f"{name} cannot be tuned. {reason}")
        values = vary[name] if isinstance(vary, Mapping) else None
        checked[name] = None if values is None else _checked_values(name, values)
    return checked


def _checked_values(name: str, values: Any) -> list[Any]:
    if name == "sort_by":
        raise InputError("Pass the function to sort by as length=, and give 'sort_by' no values.")
    values = list(values) if isinstance(values, Iterable) and type(values) is not str else [values]
    for value in values:
        changes_for({name: value})
        if name == "strategy":
            checked_strategy(value, None)
    return values
