"""All findings of a run, in order."""

from dataclasses import replace

from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, all_rules
from evalkit.diagnosis.measured import with_trial

_CAUSES = ("metric-forward", "faster-library", "worker-startup", "repeated-read", "repeated-build")


def _is_explained(general: Finding, findings: list[Finding]) -> bool:
    """Whether it only says that scoring is slow, where another finding says why."""
    causes = (it for it in findings if it.kind in _CAUSES and it.line == general.line)
    vague = general.kind in ("slow-metric", "slow-compute") and not general.fix
    return vague and any(it.seconds > general.seconds / 2 for it in causes)


def findings_of(run: Analysis) -> list[Finding]:
    """The one that can win the most comes first, unless the run ran out of memory."""
    rules = all_rules().items()
    findings = [replace(it, kind=kind) for kind, check in rules for it in check(run)]
    findings = [it for it in findings if not _is_explained(it, findings)]
    trials = {trial.kind: trial for trial in run.record.trials}
    tried = (with_trial(it, trials[it.kind], run) if it.kind in trials else it for it in findings)
    findings = [it for it in tried if it is not None]
    urgent = "memory-growth" if run.record.out_of_memory else None
    return sorted(findings, key=lambda it: (it.kind != urgent, -it.seconds, it.kind))
