"""All findings of a run, in order."""

import math
from collections.abc import Iterator
from dataclasses import replace

from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, Tier, all_rules, tier_of

_CAUSES = ("metric-forward", "faster-library", "worker-startup", "repeated-read", "repeated-build")
_FATAL = ("hang", "memory-growth", "gradients", "batch-too-large", "step-too-large")
_ALIKE = 1.5  # gains within this factor of each other


def _is_explained(general: Finding, findings: list[Finding]) -> bool:
    """Whether it only says that scoring is slow, where another finding says why."""
    vague = general.kind in ("slow-metric", "slow-compute") and tier_of(general) is Tier.OPEN
    return vague and any(_explains(it, general) for it in findings if it.kind in _CAUSES)


def _follows(general: Finding, findings: list[Finding]) -> bool:
    """Whether it only says that set-up is slow, and the finding that says why has yet to come."""
    reads = (it.seconds for it in findings if it.kind == "repeated-read")
    return general.kind == "setup" and max(reads, default=0.0) > general.seconds / 2


def _explains(cause: Finding, general: Finding) -> bool:
    if cause.line == general.line:
        return cause.seconds > general.seconds / 2
    # A pool is started on one line, and waited for on another.
    is_near = (cause.file, cause.function) == (general.file, general.function)
    return is_near and math.isclose(cause.seconds, general.seconds, rel_tol=0.1)


def findings_of(run: Analysis) -> list[Finding]:
    rules = all_rules().items()
    changes = run.record.faster.changes if run.record.faster else ()
    done = {it.kind for it in changes if it.status == "kept"}
    findings = [
        replace(it, kind=kind) for kind, check in rules if kind not in done for it in check(run)
    ]
    fatal = [it for it in findings if tier_of(it) is Tier.FATAL]
    others = [it for it in findings if it not in fatal and not _is_explained(it, findings)]
    return [*sorted(fatal, key=lambda it: _FATAL.index(it.kind)), *_in_order(others)]


def _in_order(findings: list[Finding]) -> Iterator[Finding]:
    """The largest first. Of those alike, one that keeps the score, and then one that is sure."""
    while findings:
        timed = [it for it in findings if it.seconds and not _follows(it, findings)] or findings
        tier = max(min(map(tier_of, timed)), Tier.OPEN)
        due = [it for it in timed if tier_of(it) <= tier]
        most = max(it.seconds for it in due)
        alike = (it for it in due if it.seconds * _ALIKE >= most)
        yield (
            best := min(alike, key=lambda it: (it.changes_score, tier_of(it), -it.seconds, it.kind))
        )
        findings = [it for it in findings if it is not best]
