"""The best trial so far, and how another takes its place. Each change is tried on top of it."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import psutil
import torch

from evalkit.base import clock
from evalkit.base.errors import is_out_of_memory
from evalkit.base.text import megabytes, seconds, shortened
from evalkit.changes.change import Alters, Change, Job, Options, catalog
from evalkit.trials.agreement import Tolerances
from evalkit.trials.race import race
from evalkit.trials.tuning.checks import Checks
from evalkit.trials.tuning.runs import OutOfTime, Rejected, Runner, Trial
from evalkit.workers.failure import describe

Vary = Mapping[str, list[Any] | None]  # what may change, and the values if the user chose them

_RUN, _RACE = 1 / 100, 1 / 10  # of the time for the search
_PROMISING = 0.08  # of a run; a smaller phase cannot give a gain that stands out
_CLEARLY = 1.25  # times as slow, or as fast, in one look
_FINALISTS = 3


class Search:
    def __init__(self, runner: Runner, vary: Vary, asked: bool, budget: float) -> None:
        self.runner, self._vary, self._asked, self._budget = runner, vary, asked, budget
        self.baseline = Trial({})
        self.trials = [self.baseline]
        self._winners = [self.baseline]  # each has beaten the one before
        self._raced: set[tuple[Trial, Trial]] = set()
        self._refused: set[str] = set()
        self._memory_at_start = psutil.Process().memory_info().rss
        self.faults: dict[str, None] = {}  # in order, and each once
        self.step = ""  # that is running
        self.on_trial: Callable[[Trial], None] = lambda _: None
        self.deadline: Callable[[], float] = lambda: math.inf

    @property
    def best(self) -> Trial:
        return next(it for it in reversed(self._winners) if not it.is_out)

    def start(self, tolerances: Tolerances) -> None:
        """The baseline's first runs, which warm up all that the trials share."""
        runner, baseline = self.runner, self.baseline
        self.on_trial(baseline)
        self._time(baseline)
        plan = runner.batches_for(baseline, self._budget * _RUN)
        self.checks = Checks(runner, plan, tolerances)
        runner.see_compute_grow(baseline, plan)
        self._look_again(baseline)
        runner.see_reading_quicken(self.checks.reference, baseline.last, plan)
        baseline.score_change = 0.0

    def run(self) -> None:
        """Until no change wins. Gains do not multiply, so one that lost may win after another."""
        done: set[tuple[str, Trial]] = set()
        while left := [it for it in self._promising() if (it.name, self.best) not in done]:
            self.step = left[0].name
            done.add((self.step, self.best))
            self._choose_among(self._looks(left[0]))
        self.step = ""

    def _promising(self) -> list[type[Change]]:
        """The largest phase comes first. Changes that are slow to start come last."""
        shares = {**self.best.last.shares, "": 1.0}
        kinds = [catalog()[it] for it in self._vary if it not in self._refused]
        kinds = [it for it in kinds if self._asked or shares.get(it.phase, 0) >= _PROMISING]
        kinds.sort(key=lambda it: it.order, reverse=True)  # in the order that they are applied
        return sorted(kinds, key=lambda it: (not it.is_usual, -shares.get(it.phase, 0)))

    def _ladders(self, kind: type[Change]) -> Iterable[Iterable[Options]]:
        if (values := self._vary[kind.name]) is not None:
            return ([{kind.name: None if it == kind.default else it}] for it in values)
        runner, samples, best = self.runner, self.runner.samples, self.best
        size = samples.batch_size(best.changes) if samples.can_regroup else 0
        each = best.seconds * size / samples.total
        given = runner.model, runner.device, samples.loader
        job = Job(*given, size, samples.known, samples.length, each)
        return () if kind.why_not(samples.loader) else kind.ladders(job)

    def _looks(self, kind: type[Change]) -> list[Trial]:
        seen: list[Trial] = []
        for ladder in self._ladders(kind):
            seen += (rungs := list(self._climb(ladder)))
            if len(rungs) > 1 and self._is_far_ahead(min(it.seconds for it in rungs)):
                break
        return seen

    def _is_far_ahead(self, seconds: float) -> bool:
        return seconds * _CLEARLY < self.best.seconds

    def _climb(self, ladder: Iterable[Options]) -> Iterator[Trial]:
        """Until one fails or is clearly worse, or three in a row are no better."""
        last, least, misses = self.best, self.best.seconds, 0
        for new in ladder:
            options = {name: it for name, it in (self.best.options | new).items() if it is not None}
            if options.keys() - (self._vary.keys() - self._refused):
                return
            if (last := self._look_at(options, last)).is_out:
                return
            is_worse = last.seconds > _CLEARLY * least and len(last.times) == 1
            if is_worse and not self._is_long(last) and self._left > 0:
                with self.trying(last):  # one slow moment must not end the climb
                    last.times[:] = [min(last.seconds, self._time(last))]
            yield last
            least, misses = (last.seconds, 0) if last.seconds < least else (least, misses + 1)
            needs_a_race = self._is_far_ahead(least) and self._left < 2 * _RACE * self._budget
            if misses == 3 or last.seconds > _CLEARLY * least or needs_a_race:
                return

    @property
    def _left(self) -> float:
        return self.deadline() - clock.now()

    def _look_at(self, options: Options, like: Trial) -> Trial:
        """The trial with these options, with a rough time."""
        if known := next((it for it in self.trials if it.options == options), None):
            return known
        if self._left < 0:
            raise OutOfTime
        self.runner.deadline = self.deadline()
        self.trials.append(trial := Trial(options, rate=like.rate))
        with self.trying(trial):
            self._check_room(trial, like)
            if Alters.BATCHES in trial.alters:
                self.checks.of_regrouping(trial)
            self._time(trial)
            is_cold = any(it.starts_slowly for it in set(trial.changes) - {*like.changes})
            if is_cold or not self._is_long(trial):
                self._look_again(trial)
        return trial

    def _is_long(self, trial: Trial) -> bool:
        """So its run was mostly warm, and chance had little part in it."""
        return trial.last.steady > 3 * _RUN * self._budget

    def _look_again(self, trial: Trial) -> None:
        """In place of its first run, which was cold."""
        cold = trial.last
        trial.times.clear()
        self._time(trial)
        trial.start_up = max(cold.wall - trial.last.wall, 0.0)

    def _time(self, trial: Trial) -> float:
        return self.runner.time(trial, self.runner.batches_for(trial, self._budget * _RUN))

    def _check_room(self, trial: Trial, like: Trial) -> None:
        """A batch cannot be stopped half-way, and a process that is short of memory is killed."""
        runner, work = self.runner, self.runner.samples.work
        takes = trial.rate * sum(map(work, runner.batches_for(trial, 0.0)))
        if clock.now() + 2 * takes > runner.deadline:
            raise Rejected(f"It was not tried, as a run may take {seconds(takes)}.", [])
        own, other = (work(runner.samples.outline(it.changes).plan[-1]) for it in (trial, like))
        needed = (like.last.memory - self._memory_at_start) * (own / other - 1)
        if runner.device.type == "cpu" and needed > psutil.virtual_memory().available / 2:
            raise Rejected(f"It was not tried, as it may need {megabytes(needed)} more.", [])

    def _choose_among(self, trials: list[Trial]) -> None:
        """The quickest few each race the best so far. A winner has to pass the checks.

        The machine's speed drifts between two looks, so the quickest races unless it is far behind.
        """
        for place, trial in enumerate(sorted(trials, key=lambda it: it.seconds)[:_FINALISTS]):
            best, margin = self.best, 1.1 if place else _CLEARLY
            is_known = trial in self._winners or (trial, best) in self._raced
            if not (is_known or trial.is_out) and trial.seconds < margin * best.seconds:
                self._raced.add((trial, best))
                with self.trying(trial):
                    self._challenge(trial, best)

    def _challenge(self, trial: Trial, best: Trial) -> None:
        self.runner.deadline = self.deadline()
        allowed = max(self._budget * _RACE, self._left / 4)
        if not race(lambda: self._time(best), lambda: self._time(trial), allowed).is_clear:
            trial.note = "The gain is within the noise." if trial.seconds < best.seconds else ""
            return
        trial.note = ""
        self.checks.on_the_sample(trial)
        self._winners.append(trial)

    @contextlib.contextmanager
    def trying(self, trial: Trial) -> Iterator[None]:
        """A failure puts the trial out, and becomes its note."""
        self.on_trial(trial)
        try:
            yield
            return
        except Rejected as rejection:
            self._refuse({it.name for it in rejection.blamed})
            trial.note = str(rejection)
            self.faults[rejection.fault] = None
        except Exception as error:
            cause = shortened(describe(error).splitlines()[0], 200)
            trial.note = (
                "It ran out of memory." if is_out_of_memory(error) else f"It failed: {cause}"
            )
        except BaseException:
            trial.note = trial.note or "It was cut short."
            raise
        trial.is_out = True
        gc.collect()  # the traceback may hold the batch that did not fit
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _refuse(self, names: set[str]) -> None:
        """Any other trial with such a change passed by luck."""
        self._refused |= names
        for trial in self.trials:
            if not trial.is_out and trial.options.keys() & names:
                trial.is_out, trial.note = True, "Another trial showed that this is not safe."
