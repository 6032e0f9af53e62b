"""The best trial so far, and how another takes its place."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator

from evalkit.base.text import counted, seconds
from evalkit.trials.tuning import noise
from evalkit.trials.tuning.checks import Checks
from evalkit.trials.tuning.failures import Rejected, is_from_collating, note_on
from evalkit.trials.tuning.trials import (
    Changes,
    OutOfTime,
    Runner,
    TooSlow,
    Trial,
    free_memory,
)

_FINALISTS, _MOST_ROUNDS = 3, 10
RUNS_TO_WIN = 4  # that a trial needs after its look: to be timed, and for its last test
_PER_CHANGE = 1.03  # of two trials that are this close, the simpler is the better
Then = Callable[[Trial], None]  # a last test for a winner, which raises if it fails


def _margin(trial: Trial) -> float:
    """How far behind a trial may be through noise alone."""
    return 1 + 0.25 / math.sqrt(len(trial.measured))


class Contest:
    def __init__(self, runner: Runner, tolerance: float | None, budget: float) -> None:
        self.runner, self._budget, self._end = runner, budget, time.monotonic() + budget
        self.baseline = Trial({}, may_keep=True)
        self.trials = [self.baseline]
        self._winners = [self.baseline]  # each has beaten the one before
        self.checks = Checks(runner, self.baseline, tolerance)
        self.faults: dict[str, None] = {}  # in order, and each once
        self.refused: set[str] = set()  # changes that moved the outputs or the scores
        self.withheld: Trial | None = None  # a faster one, in a precision that is not allowed
        self.on_trial: Callable[[Trial], None] = lambda _: None

    @property
    def best(self) -> Trial:
        return next(it for it in reversed(self._winners) if it.may_keep)

    def attempt(self, new: Changes, then: Then = lambda _: None) -> None:
        """Try changes on top of the best, unless they have been tried before."""
        if self._known(new) is None:
            trial = self.look_at(new)
            if trial.may_keep or ("precision" in new and trial.measured):
                self._challenge(trial, then)

    def _on_the_best(self, new: Changes) -> Changes:
        return {name: it for name, it in (self.best.changes | new).items() if it is not None}

    def _known(self, new: Changes) -> Trial | None:
        return next((it for it in self.trials if it.changes == self._on_the_best(new)), None)

    def _stop_early_by(self, spare: float) -> None:
        """And early enough to confirm the winner."""
        pair = self.baseline.wall + self.best.wall
        self.runner.deadline = self._end - spare - max(1.2 * pair, min(4 * pair, self._budget / 5))

    def look_at(self, new: Changes, spare: float = 0.0) -> Trial:
        """The trial with these changes on top of the best, checked, and with a rough time.

        It leaves `spare` seconds for what has to follow.
        """
        if (known := self._known(new)) is not None:
            return known
        self._stop_early_by(spare)
        if time.monotonic() + 2 * self.best.wall > self.runner.deadline:
            raise OutOfTime
        self.trials.append(trial := Trial(self._on_the_best(new)))
        if not self._has_time_for(trial):
            return trial
        new = self.new_in(trial)
        starts_slowly = new.keys() & {"compile", "strategy", "loader_workers"}
        with self._running(trial):
            self.runner.score(trial, patience=math.inf if starts_slowly else 3 * self.best.wall + 2)
            may_keep, trial.note = self.check(trial, new, self.baseline)
            trial.outputs = None
            if may_keep or "precision" in new:
                self.runner.warm_up(trial)
            if trial.warm_up is None:
                return trial
            # On a CPU, a long run is mostly warm. A GPU first picks its kernels for each shape.
            is_warm = self.runner.is_on_cpu and not starts_slowly
            if not (is_warm and trial.wall > self._budget / 60):
                self.runner.time(trial)
            while 0 < len(trial.runs) < 4 and len(trial.runs) * trial.wall < self._budget / 60:
                self.runner.time(trial)
            trial.may_keep = may_keep
        return trial

    def _has_time_for(self, trial: Trial) -> bool:
        """Large batches are timed on more samples, and cannot be stopped half-way."""
        runner, timed = self.runner, self.runner.timed(trial)
        if timed.plan is runner.samples.plan:
            return True
        run = min(runner.whole(it) for it in self.trials if it.may_keep) / timed.samples
        if time.monotonic() + 2 * run < runner.deadline:
            return True
        trial.note = f"It was not tried, as a run may take {seconds(run)}. Raise seconds= for it."
        return False

    def new_in(self, trial: Trial) -> Changes:
        """What it changes from the best, with None for a change that it takes back."""
        own, best = trial.changes, self.best.changes
        return {name: own.get(name) for name in own | best if own.get(name) != best.get(name)}

    def check(self, trial: Trial, new: Changes, against: Trial) -> tuple[bool, str]:
        """Whether it gave the same scores, and a note."""
        may_keep, note, fault = self.checks.of(trial, new, against)
        if not may_keep and "precision" not in new:
            self.refused |= (names := {"sort_by"} if new.get("sort_by") else set(new))
            if fault:
                self.faults[fault] = None
                self._take_back(names)
        return may_keep, note

    def _take_back(self, names: set[str]) -> None:
        """Any earlier trial with such a change passed by luck."""
        self.refused |= names
        for trial in self.trials:
            if trial.may_keep and trial.changes.keys() & names:
                trial.may_keep, trial.note = False, "A later trial showed that this is not safe."

    @contextlib.contextmanager
    def _running(self, trial: Trial) -> Iterator[None]:
        """A failure becomes the trial's note."""
        self.on_trial(trial)
        try:
            yield
            return
        except Rejected as rejection:
            trial.note, trial.may_keep = str(rejection), False
            return
        except TooSlow:
            trial.note = "It was stopped, as it is several times as slow."
        except Exception as error:
            trial.note = note_on(error)
            is_larger = "batch_size" in trial.changes and (
                trial.changes["batch_size"] > self.runner.samples.batch_size
            )
            if is_larger and is_from_collating(error):
                self._take_back({"batch_size", "sort_by"})  # the next batch may have such a sample
        except BaseException:
            trial.note = "It was cut short."
            raise
        trial.runs, trial.warm_up, trial.may_keep = [], None, False
        gc.collect()  # the traceback may hold the batch that did not fit
        free_memory()

    def rank(self, trial: Trial) -> float:
        return self.runner.whole(trial) * _PER_CHANGE ** len(trial.changes)

    def choose(self, trials: list[Trial], then: Then) -> None:
        """The quickest few run in turns, and then the winner has to beat the best so far."""
        hopeful = 1.05 * self.runner.whole(self.best)
        rivals = {it for it in trials if it is not self.best and self.runner.whole(it) < hopeful}
        left = sorted(rivals, key=self.rank)
        self._stop_early_by(0.0)
        spare = max((RUNS_TO_WIN * it.wall for it in left[:_FINALISTS]), default=0.0)
        until = min(time.monotonic() + self._budget / 6, self.runner.deadline - spare)
        for _ in range(_MOST_ROUNDS):
            left = sorted((it for it in left if it.may_keep), key=self.rank)[:_FINALISTS]
            left = [it for it in left if self.rank(it) < self.rank(left[0]) * _margin(it)]
            if len(left) < 2 or time.monotonic() + sum(it.wall for it in left) > until:
                break
            for trial in left:
                with self._running(trial):
                    self.runner.time(trial)
        left = sorted((it for it in left if it.may_keep), key=self.rank)
        for trial in [*left, *sorted(rivals - set(left), key=self.rank)]:
            if trial.may_keep:
                self._challenge(trial, then)
                if trial.may_keep:  # or else it failed `then`, which the next may pass
                    return

    def settle_for(self, trial: Trial) -> None:
        """Take it without a challenge, as the search has been stopped."""
        self._winners.append(trial)

    def _challenge(self, trial: Trial, then: Then) -> None:
        whole = self.runner.whole
        with self._running(trial):
            pairs = int(self._budget / 8 / (trial.wall + self.best.wall))
            if not (self._wins_by_far(trial) or self._beats(trial, self.best, pairs)):
                if trial.may_keep and whole(trial) < whole(self.best):
                    trial.note = f"{trial.note} The gain is within the noise.".strip()
            elif trial.may_keep:
                then(trial)
                self._note_start_up(trial)
                self._winners.append(trial)
            elif not self.withheld or whole(trial) < whole(self.withheld):
                self.withheld = trial

    def _wins_by_far(self, trial: Trial) -> bool:
        """Where runs are long, a large gain is not worth running the best again for."""
        whole = self.runner.whole
        to_beat = whole(self.best) / 1.3
        if self.best.wall < self._budget / 60 or whole(trial) >= to_beat:
            return False
        return whole(trial, trial.last if trial.runs else self.runner.time(trial)) < to_beat

    def _beats(self, trial: Trial, other: Trial, pairs: int) -> bool:
        """The two run in turns, so that a drift in the machine's speed falls on both."""
        runner, gains = self.runner, list[float]()
        pairs = min(max(pairs, 1), noise.MOST_PAIRS)
        while True:
            turns = (trial, other) if len(gains) % 2 else (other, trial)
            times = {it: runner.whole(it, runner.time(it)) for it in turns}
            gains.append(times[other] / times[trial])
            no_time = time.monotonic() + 1.1 * (trial.wall + other.wall) > runner.deadline
            # A likely gain gets more pairs, even where runs are long.
            last = no_time or len(gains) >= max(pairs, 3 * (min(gains) > 1.1))
            if (faster := noise.is_faster(gains, last)) is not None:
                return faster

    def _note_start_up(self, trial: Trial) -> None:
        new = trial.changes.keys() - self.best.changes.keys()
        what = "Compiling" if "compile" in new else "The first start" if "strategy" in new else ""
        cost = sum(max(it.wall - trial.wall, 0) for it in {trial.first, trial.warm_up} if it)
        gain = self.runner.whole(self.best) - self.runner.whole(trial)
        if what and gain > 0 and (cost > 0.5 or "compile" in new):
            passes = counted(max(1, math.ceil(cost / gain)), "pass", "passes")
            trial.note = f"{what} takes {seconds(cost)}, which is repaid after {passes}."

    def confirm(self) -> None:
        """Run the winner against the baseline anew, as the best of many trials may be luck."""
        self.runner.deadline = self._end
        if self.best is not self.baseline:
            self.on_trial(self.best)
            if not self._beats(self.best, self.baseline, noise.MOST_PAIRS):
                self.best.note = "Against the baseline, the gain was within the noise."
                self._winners = [self.baseline]
