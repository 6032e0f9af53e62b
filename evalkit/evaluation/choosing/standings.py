"""Who leads, whom that settles, and what is scored next. It works on numbers alone.

Only one mistake matters: that the best candidate is dropped for one that is worse by more than
`within`. Each rival in each round is a chance for that, and together they get 5%.

A candidate is dropped once an upper bound on its lead over the leader is at most `within`. The
bound comes from a paired jackknife, and narrows to nothing as the data runs out.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evalkit.evaluation.parts.gaps import Gap, LeftOutScores

MISSES = 0.05
_ROUNDING = 2e-6  # of a float32 score, between batches of other sizes


@dataclass
class Form:
    """What is known of one candidate. Its scores have the sign at which more is better."""

    rounds: list[LeftOutScores] = field(default_factory=list)
    whole: float | None = None  # from a plain run
    has_diverged: bool = False

    @property
    def is_known(self) -> bool:
        return bool(self.rounds) or self.whole is not None


class Standings:
    def __init__(self, forms: dict[Any, Form], shares: list[float], within: float) -> None:
        self.forms, self.shares, self.within = forms, shares, within
        self.left = len(forms)  # in the contest
        self._gaps: dict[tuple[Any, Any, int], Gap] = {}

    def turns(self) -> Iterator[tuple[Any, bool]]:
        """Each candidate to score next, and whether on all the data or for one more round."""
        forms, last = self.forms, len(self.shares)
        yield from ((name, not last) for name in forms)
        if last and all(math.isnan(it.rounds[0].value) for it in forms.values()):
            yield self.leader, True  # if the score cannot be had at all, that shows now
        while True:
            leader, unsettled = self.leader, self.unsettled()
            self.left = len(unsettled) + 1
            if not unsettled:
                if forms[leader].whole is not None:
                    return
                yield leader, True
            elif (depth := min(len(forms[it].rounds) for it in unsettled)) == last:
                yield (leader if forms[leader].whole is None else unsettled[0]), True
            else:
                behind = [leader, *unsettled]  # it goes first, so that it still leads after Ctrl-C
                yield from [(it, False) for it in behind if len(forms[it].rounds) == depth]

    @property
    def leader(self) -> Any:
        """The best on the most data. Of those with a plain run, only the best can lead."""
        forms = self.forms
        done = [name for name, it in forms.items() if it.whole is not None]
        first = [max(done, key=lambda it: _or_worst(forms[it].whole))] if done else []

        def rank(name: Any) -> tuple[bool, int, float]:
            form = forms[name]
            value = _or_worst(form.rounds[-1].value if form.rounds else form.whole)
            is_fit = (
                form.is_known and not form.has_diverged and _or_worst(form.whole or 0.0) > -math.inf
            )
            return is_fit, len(form.rounds), value

        return max([*first, *(name for name in forms if name not in done)], key=rank)

    def unsettled(self) -> list[Any]:
        """Those that may still be better than the leader by more than `within`."""
        ahead = self._ahead_by(self._bound)
        return [name for name in self.forms if not ahead[name] <= self.within]

    def not_told_apart(self) -> list[Any]:
        """Those that may be as good as the leader on more data of this kind, by a 95% interval."""

        def bound(name: Any, other: Any) -> float:
            if (gap := self.gap(name, other)).value == -math.inf:
                return gap.value
            return gap.value + gap.margin(0.025)

        ahead, leader = self._ahead_by(bound), self.leader
        return [name for name in self.forms if name != leader and not ahead[name] < 0]

    def _ahead_by(self, bound: Callable[[Any, Any], float]) -> dict[Any, float]:
        """At most, of the leader. That may also follow from a bound against an earlier leader."""
        forms = self.forms
        ahead, through = {self.leader: 0.0}, [self.leader]
        leaders = {self._leader_of(at) for at in range(len(self.shares))}
        for name in sorted(forms, key=lambda it: (-len(forms[it].rounds), it not in leaders)):
            if name not in ahead:
                found = (bound(name, other) + ahead[other] for other in through)
                ahead[name] = min((it for it in found if not math.isnan(it)), default=math.inf)
                through += [name] if name in leaders else []
        return ahead

    def _leader_of(self, at: int) -> Any:
        values = {
            k: _or_worst(it.rounds[at].value) for k, it in self.forms.items() if it.rounds[at:]
        }
        return max(values, key=values.__getitem__, default=None)

    def _bound(self, name: Any, other: Any) -> float:
        ours, theirs = self.forms[name], self.forms[other]
        if ours.whole is not None and theirs.whole is not None:
            return _difference(ours.whole, theirs.whole)
        if ours.has_diverged or _or_worst(ours.whole or 0.0) == -math.inf:
            return -math.inf
        if (at := min(len(ours.rounds), len(theirs.rounds)) - 1) < 0:
            return math.inf
        return self.gap(name, other, at).value + self.margin(name, other, at)

    def gap(self, name: Any, other: Any, at: int | None = None) -> Gap:
        """By default, on all the samples that both have had."""
        ours, theirs = self.forms[name].rounds, self.forms[other].rounds
        at = min(len(ours), len(theirs)) - 1 if at is None else at
        if at < 0:
            return Gap(math.nan)
        if (key := (name, other, at)) not in self._gaps:
            a, b = ours[at], theirs[at]
            if self.forms[name].has_diverged or (self.shares[at] == 1 and math.isnan(a.value)):
                self._gaps[key] = Gap(-math.inf)
            elif len(a.sizes) != len(b.sizes) or not np.isfinite([a.value, b.value]).all():
                self._gaps[key] = Gap(a.value - b.value)
            else:
                self._gaps[key] = Gap.between(a, b)
        return self._gaps[key]

    def margin(self, name: Any, other: Any, at: int) -> float:
        """How far their difference on the whole data may be from that in a round."""
        gap = self.gap(name, other, at)
        trend = abs(gap.bias) * -math.log(self.shares[at])
        return self._by_chance(gap, at) + trend + self._drift(other, at)

    def _by_chance(self, gap: Gap, at: int) -> float:
        """Less and less of the data is unknown."""
        if self.shares[at] == 1 or gap.value == -math.inf:
            return 0.0
        rivals = sum(len(it.rounds) > at for it in self.forms.values()) - 1
        chance = MISSES / (max(1, rivals) * (len(self.shares) - 1))
        return gap.margin(chance) * math.sqrt(1 - self.shares[at])

    def _drift(self, name: Any, at: int) -> float:
        """How much further its plain score lies from that round's than chance explains.

        A score may change with the number of samples, or with which of them share a batch. A part
        may also lack a few that decide it. The part's differences are then unsure by as much.
        """
        form = self.forms[name]
        if form.whole is None:
            return 0.0
        part = form.rounds[at]
        itself = part.gap_to_zero()
        by_chance = self._by_chance(itself, at) if math.isfinite(itself.error) else 0.0
        return max(abs(form.whole - part.value) - by_chance - _ROUNDING * abs(form.whole), 0.0)


def _or_worst(value: float | None) -> float:
    return -math.inf if value is None or math.isnan(value) else value


def _difference(first: float, second: float) -> float:
    first, second = _or_worst(first), _or_worst(second)
    return 0.0 if first == second else first - second
