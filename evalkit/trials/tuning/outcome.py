"""Puts the end of a search into words and rows."""

import math
from collections.abc import Iterator

from evalkit.base.text import counted, duration, percent, seconds
from evalkit.changes.change import Alters
from evalkit.changes.printing import code_for
from evalkit.changes.settings import settings_of
from evalkit.trials.agreement import FLOAT32
from evalkit.trials.tuning.runs import Trial
from evalkit.trials.tuning.search import Search
from evalkit.trials.tuning.whole import Whole
from evalkit.trials.views.tuning import Code, Row, Tuning

_USABLE = 0.1  # a lower precision that moves a score by more is not worth advising


class Outcome:
    def __init__(self, search: Search, whole: Whole, kept: Trial, interrupted: bool) -> None:
        self._search, self._whole, self._kept = search, whole, kept
        self._baseline, self._samples = search.baseline, search.runner.samples
        self._interrupted = interrupted

    def tuning(self, unchecked: str, padding: tuple[int, float] | None) -> Tuning:
        """`unchecked` says why the best trial did not run on all of the data."""
        runner, changes = self._search.runner, self._kept.changes
        options = {it.name: it.value for it in changes if not it.is_setting}
        if len(options) < len(changes):
            options["settings"] = settings_of(changes)
        options |= {name: step for name, step in vars(runner.steps).items() if step is not None}
        sentences = [self._verdict(unchecked), *self._search.faults, *self._caveats(padding)]
        return Tuning(
            options,
            self._whole.seconds(self._kept),
            Code(code_for(changes, runner.device.type)),
            tuple(map(self._row, self._search.trials)),
            " ".join(filter(None, sentences)),
            tuple(self._footnotes()),
        )

    def _speedup(self, trial: Trial) -> float:
        """Whole passes are compared with whole passes, and projections with projections."""
        if self._whole.has_run(trial):
            return self._whole.seconds(self._baseline) / self._whole.seconds(trial)
        return self._baseline.seconds / trial.seconds

    def _row(self, trial: Trial) -> Row:
        speedup, memory = self._speedup(trial), trial.last.memory
        note = trial.note or self._repayment(trial)
        time = self._whole.seconds(self._baseline) / speedup
        return Row(trial.name, time, speedup, trial.score_change, memory, trial is self._kept, note)

    def _verdict(self, unchecked: str) -> str:
        kept, best = self._kept, self._search.best
        if not self._baseline.times:
            return f"Nothing was measured. {unchecked}"
        if best is not kept and self._speedup(best) > 1:  # the machine may have slowed since
            return (
                f"With {best.name}, validation looks {self._speedup(best):.1f} times as fast, but "
                f"nothing is kept before it has given the same scores on all the data. {unchecked}"
            )
        if kept is self._baseline:
            if self._interrupted:
                return "Ctrl-C stopped the search before it found a gain."
            if self._search.step:
                return "The search ended before it found a gain. Leave out seconds=, or raise it."
            if len(self._search.trials) == 1:
                return "No other settings were measured, so keep your settings."
            return "Nothing with the same scores was clearly faster, so keep your settings."
        scores = "with the same scores on all the data"
        if kept.score_change > FLOAT32:
            scores = f"and the scores on all the data move by up to {percent(kept.score_change)}"
        before, after = (duration(self._whole.seconds(it)) for it in (self._baseline, kept))
        return (
            f"With {kept.name}, validation is {self._speedup(kept):.1f} times as fast, {scores}. "
            f"A whole pass takes {after}, against {before}."
        )

    def _repayment(self, trial: Trial) -> str:
        gain = self._baseline.seconds - trial.seconds
        if not (any(it.starts_slowly for it in trial.changes) and trial.start_up > gain > 0):
            return ""
        passes = counted(math.ceil(trial.start_up / gain), "pass", "passes")
        return f"Its first start takes {seconds(trial.start_up)}, which is repaid after {passes}."

    def _caveats(self, padding: tuple[int, float] | None) -> Iterator[str]:
        yield self._repayment(self._kept)
        if padding is not None:
            yield (
                f"Every sample is padded to {padding[0]:,}, and {padding[1]:.0%} of that is "
                "padding. Pad each batch in the collate function instead, with pad_sequence, or "
                "with DataCollatorWithPadding in place of padding='max_length'. Then tune again."
            )
        rough = [it for it in self._search.trials if Alters.PRECISION in it.alters and it.is_out]
        checked = [it for it in rough if it.score_change < _USABLE]
        trial = max(checked, key=self._speedup, default=None)
        if trial and self._speedup(trial) > self._speedup(self._kept):
            allowing = 10 ** math.ceil(math.log10(max(trial.score_change, 1e-3)))
            yield (
                f"With {trial.name}, it would be {self._speedup(trial):.1f} times as fast. That "
                f"moves the scores by {percent(trial.score_change)}, so it needs "
                f"tolerance={allowing}."
            )

    def _footnotes(self) -> Iterator[str]:
        samples = self._samples
        whole = "a whole pass" if samples.is_counted else f"{samples.total:,} batches"
        yield (
            f"Trials ran a few batches each, and their times are projected to {whole}. Warm-up is "
            "left out. Memory is the process's peak, or the GPU's."
        )
        if not samples.can_regroup:
            yield f"Other batches were not tried. {samples.why_no_plan}"
        if self._search.step and not self._interrupted:
            yield f"The search ended while it was at {self._search.step}. Raise seconds= for more."
