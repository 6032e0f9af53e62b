"""What a trial adds to a finding."""

from dataclasses import replace

from evalkit.base.text import percent, visible
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding
from evalkit.timing.record import Trial

_MOST = 0.7  # of what a change affects; if the trial covered less, the saving stays an estimate
_SAME = 1e-4  # a trial gives 0 for outputs that agree, and older profiles have less than this


def with_trial(finding: Finding, trial: Trial, run: Analysis) -> Finding | None:
    """None if the change did not help."""
    if trial.speedup is None:
        why = f"There was no trial of the model, as {visible(trial.note).rstrip('.')}."
        return replace(finding, message=f"{finding.message} {why}")
    replayed = max((it.seconds for it in run.record.model_calls), default=0.0)
    spent = run.model_seconds * min(1.0, replayed / (run.ledger.seconds["predict"] or 1))
    affected = run.ledger.stages()["in"] if finding.kind == "small-batches" else run.model_seconds
    gain, message, moved = spent * (1 - 1 / trial.speedup), finding.message, trial.output_change
    if spent >= _MOST * affected:
        # Without gradients there is memory to win, even where there is no time.
        if gain < 0.05 * run.ledger.validation and finding.kind != "gradients":
            return None
        finding = replace(finding, seconds=max(gain, 0.0), basis="measured")
        message = message.replace(f" {finding._estimate}", "") if finding._estimate else message
    message += f" In a trial, the model was {trial.speedup:.1f} times as fast, {_outputs(moved)}."
    if (moved is None or moved > _SAME) and not finding.changes_score:
        message += f" {visible(trial.note)}" if trial.note else ""
        warning = "That may change the score, as a trial did not give the same outputs."
        finding = replace(finding, changes_score=True, _advice=f"{finding._advice} {warning}")
    return replace(
        finding,
        message=message,
        evidence={**finding.evidence, "speedup": trial.speedup, "output_change": moved},
    )


def _outputs(change: float | None) -> str:
    if change is None:
        return "and its outputs could not be compared"
    same = change <= _SAME
    return "with the same outputs" if same else f"and its outputs changed by {percent(change)}"
