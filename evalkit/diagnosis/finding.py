"""A finding, and how a rule makes one."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from evalkit.base.plugins import modules_in
from evalkit.base.text import visible
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.measured import Tried
from evalkit.diagnosis.places import Place
from evalkit.timing.record import Frame, Option


class Tier(enum.IntEnum):
    """How sure it is that the advice wins a finding's seconds."""

    FATAL = enum.auto()  # it is why the run hangs, or ran out of memory
    SURE = enum.auto()  # it was measured, or the work goes away
    OPEN = enum.auto()  # the work is needed, and how much of it can go is not known
    UNTRIED = enum.auto()  # the advice may win nothing at all
    LESS = enum.auto()  # it makes no pass cheaper


class NoFix(enum.Enum):
    """Why a finding has nothing to paste."""

    EDIT = "this takes an edit inside the code that does the work"
    CHOICE = "only you know which of this work you can do without"
    NAMES = "the code would need a variable that evalkit did not find in your program"
    OPTION = "evalkit found no option that sets this"
    METRICS = "that work must first be written as metrics"
    STALE = "evalkit cannot tell that a cached result would stay right"
    STATE = "a cached object would carry its state over, which could change the score"
    ONCE = "this time is paid only once"
    DATA = "evalkit does not know what makes a sample costly"
    OUTSIDE = "the cause is outside your program"
    CAUSE = "the right change depends on what that code is meant to do"

    @property
    def sentence(self) -> str:
        return f"There is nothing to paste, as {self.value}."


@dataclass(frozen=True)
class Finding:
    """Something to change. `seconds` is the gain if it is "measured", or else the time at stake."""

    kind: str
    seconds: float
    message: str  # all of it, in words
    file: str | None = None
    line: int | None = None
    function: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict, hash=False)  # the figures behind it
    fix: str = ""  # code or a setting, where there is one
    basis: Literal["measured", "estimated"] = "estimated"
    changes_score: bool = False
    option: str | None = None  # that controls the slow work, as in "Runner.plots = True"
    # Two sentences of `message`, for the verdict.
    _lead: str = field(default="", repr=False)
    _advice: str = field(default="", repr=False)
    _tier: Tier = field(default=Tier.SURE, repr=False)
    _no_fix: str = field(default="", repr=False)  # why `fix` is empty
    _place: Place | None = field(default=None, repr=False)


def found(
    seconds: float,
    observation: str | tuple[str, ...],
    advice: str,
    more: str = "",
    *,
    fix: str | NoFix,
    at: Frame | None = None,
    during: Place | None = None,
    changes_score: bool = False,
    option: Option | None = None,
    tier: Tier = Tier.SURE,
    tried: Tried | None = None,
    **evidence: Any,
) -> Finding:
    """For a rule to yield. `observation` is one or more sentences, and `advice` is one.

    `seconds` is the time at stake. What a trial has measured takes its place.
    A `fix` that may be empty is given as `fix or NoFix...`. `during` is by default where `at` ran.
    """
    lead, *details = [observation] if isinstance(observation, str) else observation
    sentences = [lead, *details, advice, more, tried.sentence if tried else ""]
    if (gain := tried.seconds if tried else None) is not None:
        seconds, tier = max(gain, 0.0), min(tier, Tier.SURE)
    if tried and tried.speedup is not None:
        evidence |= {"speedup": tried.speedup, "output_change": tried.output_change}
        if tried.moves_outputs and not changes_score:
            advice += " That may change the score, as a trial did not give the same outputs."
            changes_score = True
    finding = Finding(
        "",
        seconds,
        " ".join(filter(None, sentences)),
        evidence=evidence,
        fix="" if isinstance(fix, NoFix) else fix,
        basis="estimated" if gain is None else "measured",
        changes_score=changes_score,
        option=visible(option) if option else None,
        _lead=lead,
        _advice=advice,
        _tier=tier,
        _no_fix=fix.sentence if isinstance(fix, NoFix) else "",
        _place=during or (Place(line=(at.file, at.line)) if at else None),
    )
    return replace(finding, file=at.file, line=at.line, function=at.function) if at else finding


def tier_of(finding: Finding) -> Tier:
    return finding._tier


def why_no_fix(finding: Finding) -> str:
    return finding._no_fix


def place_of(finding: Finding) -> Place | None:
    return finding._place


Rule: TypeAlias = Callable[[Analysis], Iterator[Finding]]
_rules: dict[str, Rule] = {}


def rule(kind: str) -> Callable[[Rule], Rule]:
    """Marks a function in `rules/` that looks at a run, and yields findings of this kind."""
    return lambda function: _rules.setdefault(kind, function)


def all_rules() -> dict[str, Rule]:
    modules_in("evalkit.diagnosis.rules")
    return _rules
