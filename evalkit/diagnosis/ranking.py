"""All findings of a run, in order."""

import math
from dataclasses import replace

from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, all_rules
from evalkit.diagnosis.measured import with_trial

_CAUSES = ("metric-forward", "faster-library", "worker-startup", "repeated-read", "repeated-build")


def _is_explained(general: Finding, findings: list[Finding]) -> bool:
    """Whether it only says that scoring is slow, where another finding says why."""
    vague = general.kind in ("slow-metric", "slow-compute") and not general.fix
    return vague and any(_explains(it, general) for it in findings if it.kind in _CAUSES)


def _explains(cause: Finding, general: Finding) -> bool:
    if cause.line == general.line:
        return cause.seconds > general.seconds / 2
    # A pool is started on one line, and waited for on another.
    is_near = (cause.file, cause.function) == (general.file, general.function)
    return is_near and math.isclose(cause.seconds, general.seconds, rel_tol=0.1)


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
