"""The last word on a trial: all of the data, run both ways, from the state that the user gave."""

import statistics

from evalkit.base.random_state import fixed_seed
from evalkit.changes.state import SavedState
from evalkit.trials.race import LEAST_GAIN, race
from evalkit.trials.tuning.checks import Checks
from evalkit.trials.tuning.runs import Rejected, Runner, Trial


class Whole:
    def __init__(self, runner: Runner, baseline: Trial, state: SavedState) -> None:
        self._runner, self._baseline, self._state = runner, baseline, state
        self._scores: dict[Trial, object] = {}
        self._times: dict[Trial, list[float]] = {}

    def seconds(self, trial: Trial) -> float:
        """For a pass: as it was measured, or else as it was projected."""
        return statistics.median(self._times.get(trial) or [trial.seconds])

    def has_run(self, trial: Trial) -> bool:
        return trial in self._times and self._baseline in self._times

    def cost(self, trial: Trial) -> float:
        """Of `confirm`, in seconds."""
        warm_up = self._baseline.start_up + self._runner.first_read
        return sum(self.seconds(it) + warm_up for it in (self._baseline, trial))

    def confirm(self, trial: Trial, checks: Checks, seconds: float) -> None:
        """The best of many trials may be luck, so it also has to win anew."""

        def plain() -> float:
            took = self._run(self._baseline)
            checks.on_the_whole(trial, self._scores[self._baseline], self._scores[trial])
            return took

        if race(plain, lambda: self._run(trial), seconds).ratio < LEAST_GAIN:
            raise Rejected("On all the data, the gain was within the noise.", [])

    def _run(self, trial: Trial) -> float:
        self._state.restore()
        with fixed_seed():
            run = self._runner.run_warm(trial, None)
        self._scores[trial] = run.scores
        # Whatever the model builds in its very first call, it has now built again.
        samples = self._runner.samples
        warm = trial.call_rate * samples.work(samples.outline(trial.changes).plan[-1])
        self._times.setdefault(trial, []).append(run.wall - max(run.first_call - warm, 0.0))
        return self._times[trial][-1]
