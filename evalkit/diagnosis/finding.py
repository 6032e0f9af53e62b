"""A finding, and how a rule makes one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from evalkit.base.plugins import modules_in
from evalkit.diagnosis.analysis import Analysis
from evalkit.timing.record import Frame


@dataclass(frozen=True)
class Finding:
    """Something to change. `seconds` is about the most that the change can win."""

    kind: str
    seconds: float
    message: str  # all of it, in words
    file: str | None = None
    line: int | None = None
    function: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict, hash=False)  # the figures behind it
    fix: str = ""  # code or a setting, where there is one
    basis: Literal["measured", "estimated"] = "estimated"  # of `seconds`
    changes_score: bool = False
    # Two sentences of `message`, for the verdict.
    _lead: str = field(default="", repr=False)
    _advice: str = field(default="", repr=False)
    _estimate: str = field(default="", repr=False)  # the sentence that a trial makes untrue
    _change: tuple[str, Any] | None = field(default=None, repr=False)  # its name and value


def found(
    seconds: float,
    observation: str | tuple[str, ...],
    advice: str,
    more: str = "",
    *,
    at: Frame | None = None,
    fix: str = "",
    changes_score: bool = False,
    estimate: str = "",
    change: tuple[str, Any] | None = None,
    **evidence: Any,
) -> Finding:
    """For a rule to yield. `observation` is one or more sentences, and `advice` is one.

    `change` is the name and the value of a `Change` that a trial can measure.
    """
    lead, *details = [observation] if isinstance(observation, str) else observation
    finding = Finding(
        "",
        seconds,
        " ".join(filter(None, (lead, *details, advice, more, estimate))),
        evidence=evidence,
        fix=fix,
        changes_score=changes_score,
        _lead=lead,
        _advice=advice,
        _estimate=estimate,
        _change=change,
    )
    return replace(finding, file=at.file, line=at.line, function=at.function) if at else finding


def change_in(finding: Finding) -> tuple[str, Any] | None:
    return finding._change


Rule: TypeAlias = Callable[[Analysis], Iterator[Finding]]
_rules: dict[str, Rule] = {}


def rule(kind: str) -> Callable[[Rule], Rule]:
    """Marks a function in `rules/` that looks at a run, and yields findings of this kind."""
    return lambda function: _rules.setdefault(kind, function)


def all_rules() -> dict[str, Rule]:
    modules_in("evalkit.diagnosis.rules")
    return _rules
