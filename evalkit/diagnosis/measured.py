"""What the trials of a run say about a kind of finding."""

from collections.abc import Iterable
from typing import NamedTuple

from evalkit.base.text import percent, visible
from evalkit.diagnosis.analysis import Analysis
from evalkit.timing.record import Trial

_SAME = 1e-4  # a trial gives 0 for outputs that agree, and older profiles have less than this


class Tried(NamedTuple):
    seconds: float | None = None  # that the change saves, if that was measured
    speedup: float | None = None
    output_change: float | None = None
    sentence: str = ""
    value: int | str = ""
    replayed: float = 0.0  # the seconds of the calls that it stands for
    fails: bool = False

    @property
    def moves_outputs(self) -> bool:
        return self.output_change is None or self.output_change > _SAME

    def rules_out(self, run: Analysis) -> bool:
        return self.fails or (self.seconds is not None and not run.matters(self.seconds))


def seconds_of(run: Analysis, positions: Iterable[int]) -> float:
    """The time of some of `Record.model_calls`, without their first call's own cost."""
    calls, ledger = run.record.model_calls, run.ledger
    own = sum(calls[at].seconds for at in positions)
    every = sum(it.seconds for it in calls) or 1
    own *= min(1.0, ledger.seconds["predict"] / every) or 1  # some may have been in training
    once = run.causes.once("predict") * own / every
    on_the_device = run.model_seconds / (ledger.seconds["predict"] or 1) if ledger.devices else 1.0
    return max(own * on_the_device - once, 0.0)


def tried(run: Analysis, kind: str) -> Tried:
    trials = [it for it in run.record.trials if it.kind in (kind, "")]
    if any(it.fails for it in trials):
        return Tried(fails=True)
    if not (raced := [(it, it.speedup) for it in trials if it.speedup is not None]):
        notes = (f"There was no trial of the model, as {visible(it.note)}." for it in trials)
        return Tried(sentence=next(notes, ""))
    spent = [(seconds_of(run, _calls_of(run, it)), speedup) for it, speedup in raced]
    before, after = sum(it for it, _ in spent), sum(it / speedup for it, speedup in spent)
    faster = [it for it, speedup in raced if speedup > 1] or [raced[0][0]]
    worst = max(faster, key=lambda it: _SAME * 2 if it.output_change is None else it.output_change)
    speedup = before / after if after else 1.0
    sentence = f"In a trial, the model was {speedup:.1f} times as fast, {_outputs(worst)}."
    return Tried(
        before - after,
        speedup,
        worst.output_change,
        f"{sentence} {visible(worst.note)}".rstrip(),
        raced[0][0].value,
        before,
    )


def _calls_of(run: Analysis, trial: Trial) -> Iterable[int]:
    busiest = run.ledger.busiest
    return trial.calls or ([run.record.model_calls.index(busiest)] if busiest else [])


def _outputs(trial: Trial) -> str:
    if (change := trial.output_change) is None:
        return "and its outputs could not be compared"
    if change >= 1:  # as for labels, of which any one may differ
        return "and some of its outputs changed"
    same = change <= _SAME
    return "with the same outputs" if same else f"and its outputs changed by {percent(change)}"
