"""`tune(validate)`: calls a function under some settings, and keeps those with the same scores."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalkit.base import clock
from evalkit.base.errors import is_out_of_memory
from evalkit.base.progress import Progress
from evalkit.base.random_state import Draws, fixed_seed
from evalkit.base.scores import numbers
from evalkit.base.text import duration, percent, shortened
from evalkit.batches.packing import copy_array, pack
from evalkit.changes.change import Alters, Change, Job, Options, catalog, changes_for, in_words
from evalkit.changes.settings import Settings
from evalkit.changes.state import SavedState
from evalkit.trials import reasons
from evalkit.trials.agreement import FLOAT32, Tolerances, parts_of, worst_difference
from evalkit.trials.comparison import scores_in
from evalkit.trials.faster.run import Rehearsal
from evalkit.trials.race import LEAST_GAIN, Gain, race
from evalkit.trials.tolerance import check_names, held_to, largest_change
from evalkit.trials.tuning.mirror import mirrored
from evalkit.trials.views.tuning import Code, Row, Tuning

# Sorting would change the order, which a score can depend on without showing it here.
USUAL = ("skip_padding", "batch_size", "channels_last", "precision")
_LONGEST_BATCH = 2.0  # seconds. That also bounds its memory.
_CODE = "with evalkit.faster(tuned.settings):\n    ...  # your program"
_SAY_NOTHING = (
    "Its scores are all 0, 1 or NaN, so they would hide a change. Tune a model that has trained "
    "for a while."
)


@dataclass(eq=False)
class _Trial:
    options: Options
    times: list[float] = field(default_factory=list)
    score_change: float = math.nan
    note: str = ""  # what speaks against it

    @property
    def changes(self) -> list[Change]:
        return list(changes_for(self.options))

    @property
    def name(self) -> str:
        return in_words(self.changes) or "baseline"

    @property
    def seconds(self) -> float:
        return statistics.median(self.times or [math.nan])


class _Stop(Exception):
    """The message is for the verdict."""


class FunctionTuner:
    def __init__(
        self,
        validate: Callable[[], Any],
        vary: Mapping[str, list[Any] | None],
        tolerances: Tolerances,
        seconds: float | None,
    ) -> None:
        self._validate, self._vary, self._tolerances = validate, vary, tolerances
        self._end = clock.now() + (seconds or math.inf)
        self._best = self._baseline = _Trial({})
        self._trials = [self._baseline]
        self._reference: tuple[Any, Draws] | None = None  # the scores, and the generators after
        self._loops: tuple[Any, ...] = ()
        self._job: Job | None = None

    def tuning(self, progress: bool | None) -> Tuning:
        why = ""
        with (
            SavedState(self._validate) as self._state,
            Progress("tune", None, "run", progress) as self._bar,
        ):
            try:
                self._search()
            except _Stop as stop:
                why = str(stop)
            except KeyboardInterrupt:
                why = "Ctrl-C stopped the search."
        best, before = self._best, self._baseline.seconds
        rows = tuple(
            Row(
                it.name,
                it.seconds,
                before / it.seconds,
                it.score_change,
                math.nan,
                it is best,
                it.note,
            )
            for it in self._trials
        )
        verdict = " ".join(filter(None, [self._verdict(), why]))
        note = "Each trial is a whole call of the function. Its settings hold for the loops it ran."
        return Tuning(
            {"settings": self._settings(best)}, best.seconds, Code(_CODE), rows, verdict, (note,)
        )

    def _verdict(self) -> str:
        best, before = self._best, self._baseline.seconds
        if best is self._baseline:
            return "No settings were found that are faster and give the same scores."
        scores = "with the same scores"
        if best.score_change > FLOAT32:
            scores = f"and the scores move by up to {percent(best.score_change)}"
        return (
            f"With {best.name}, validation is {before / best.seconds:.1f} times as fast, {scores}. "
            f"A call takes {duration(best.seconds)}, against {duration(before)}."
        )

    def _search(self) -> None:
        baseline = self._baseline
        self._run(baseline)  # it is cold
        if self._job is None:
            raise _Stop("It called no model under torch.no_grad().")
        self._run(baseline)
        del baseline.times[0]
        if baseline.note:
            raise _Stop(f"{baseline.note} {reasons.RANDOM}")
        assert self._reference is not None
        if all(it in (0, 1) or math.isnan(it) for it in _floats(self._reference[0]) or [0.5]):
            raise _Stop(_SAY_NOTHING)
        for name, values in self._vary.items():
            for ladder in self._ladders(catalog()[name], values, self._job):
                if self._climb(ladder) and values is None:
                    break

    def _ladders(
        self, kind: type[Change], values: list[Any] | None, job: Job
    ) -> Iterable[Iterable[Options]]:
        if kind.alters is Alters.PRECISION and not self._tolerances:
            return []
        if values is not None:
            return [[{kind.name: it}] for it in values]
        # Every second rung, as each costs a whole call.
        ladders = (list(it) for it in kind.ladders(job))
        return [[it for it in each[1::2] or each if self._fits(it, job)] for each in ladders]

    @staticmethod
    def _fits(options: Options, job: Job) -> bool:
        growth = (options.get("batch_size") or 0) / (job.batch_size or 1)
        return growth <= 1 or growth * job.batch_seconds < _LONGEST_BATCH * growth**0.5

    def _climb(self, ladder: Iterable[Options]) -> bool:
        """Whether it found a new best. It goes on while each rung is faster than the last."""
        best, top = self._best, self._best
        for new in ladder:
            options = {name: it for name, it in (best.options | new).items() if it is not None}
            self._trials.append(trial := _Trial(options))
            self._run(trial)
            if not trial.note and trial.seconds * LEAST_GAIN > top.seconds:
                trial.times[:] = [min(trial.seconds, self._run(trial))]  # it may be chance
            if trial.note or trial.seconds * LEAST_GAIN > top.seconds:
                break
            top = trial
        if top is not best:
            gain = Gain.of([best.seconds], [top.seconds])
            if not gain.is_clear:
                left = min(self._end - clock.now(), 8 * best.seconds)
                gain = race(lambda: self._run(best), lambda: self._run(top), left)
            if gain.is_clear and not top.note:
                top.note = self._fault_in_the_mirror(top, best)
                self._best = best if top.note else top
            top.note = top.note or ("" if gain.is_clear else "The gain is within the noise.")
        return self._best is not best

    def _fault_in_the_mirror(self, trial: _Trial, best: _Trial) -> str:
        """Other batches or padding must not matter to the model that training will make, either."""
        exact = [it for it in trial.changes if it.alters is not Alters.PRECISION]
        if not any(it.needs_a_copy or it.separates_rows for it in {*exact} - {*best.changes}):
            return ""
        options = {it.name: it.value for it in exact}
        self._need_time(trial, self._baseline.seconds + 2 * trial.seconds)
        try:
            if (before := self._mirrored_reference) is None:
                return ""
            after = self._scores_of(options, mirrored())
        finally:  # so that what the function saves is of the real model
            self._scores_of(options, contextlib.nullcontext())
        found = worst_difference(before, after, {None: FLOAT32})
        name = shortened(found.where or "the score", 60)
        return "" if found.allowed else f"With other predictions, {name} is {found.detail}."

    @functools.cached_property
    def _mirrored_reference(self) -> Any:
        return self._scores_of({}, mirrored())

    def _scores_of(self, options: Options, model: contextlib.AbstractContextManager[None]) -> Any:
        """None if the function cannot take such outputs."""
        self._state.restore()
        with contextlib.suppress(Exception):
            with fixed_seed(), Rehearsal(self._settings(_Trial(options))), model:
                outcome = self._validate()
            return _copy_of(self._scores_in(outcome))
        return None

    def _scores_in(self, outcome: Any) -> Any:
        return scores_in("The function", outcome, [it for it in self._tolerances if it], set())

    def _settings(self, trial: _Trial) -> Settings:
        return Settings(**trial.options, checked_in=self._loops)

    def _run(self, trial: _Trial) -> float:
        """Each call starts from the same state, and has its scores checked."""
        if self._reference:
            self._need_time(trial, self._best.seconds)
        self._bar.reach(sum(len(it.times) for it in self._trials), trial.name)
        self._state.restore()
        try:
            with fixed_seed(), (run := Rehearsal(self._settings(trial))):
                began, outcome = clock.now(), self._validate()
                trial.times.append(clock.now() - began)
                draws = Draws()
        except Exception as error:
            if trial is self._baseline:
                raise
            cause = "ran out of memory" if is_out_of_memory(error) else f"failed: {error!r}"
            trial.note = f"It {shortened(cause, 200)}."
            return math.inf
        scores = self._scores_in(outcome)
        if self._reference is None:
            self._reference = _copy_of(scores), draws
            self._loops, self._job = run.loops, run.job
            check_names(self._tolerances, scores)
        trial.note = trial.note or self._fault(trial, scores, draws) or run.why_unused()
        return trial.times[-1]

    def _need_time(self, trial: _Trial, seconds: float) -> None:
        if clock.now() + seconds > self._end:
            trial.note = trial.note or ("" if trial.times else "It was not tried.")
            raise _Stop("The time ran out. Leave out seconds=, or raise it.")

    def _fault(self, trial: _Trial, after: Any, draws: Draws) -> str:
        assert self._reference is not None
        (before, usual), allowed = self._reference, dict(self._tolerances)
        trial.score_change = largest_change(_by_name(before), _by_name(after))
        if not any(it.alters is Alters.PRECISION for it in trial.changes):
            allowed = {}  # a tolerance is for a lower precision, and excuses no other change
        elif isinstance(before, Mapping) and isinstance(after, Mapping):
            before, after = held_to(allowed, before), held_to(allowed, after)
        found = worst_difference(
            before, after, allowed | {None: max(allowed.get(None, 0), FLOAT32)}
        )
        if not found.allowed:
            return f"{shortened(found.where or 'The score', 60)} is {found.detail}."
        return "" if draws.is_like(usual) else "It draws other random numbers, as training would."


def _copy_of(scores: Any) -> Any:
    return pack([scores]).map(copy_array).unpack()[0]


def _by_name(scores: Any) -> Any:
    parts = parts_of(scores)
    return {"": scores} if parts is None else {k: _nested(it) for k, it in parts.items()}


def _nested(score: Any) -> Any:
    return score if parts_of(score) is None else _by_name(score)


def _floats(scores: Any) -> list[float]:
    found = numbers(_by_name(scores))
    return [float(it) for name, it in found if type(it) is not int and name != "epoch"]
