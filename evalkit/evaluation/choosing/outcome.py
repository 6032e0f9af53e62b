"""All that a contest has found so far, and the ranking that follows from it."""

import contextlib
import math
from typing import Any, NamedTuple

from evalkit.base.errors import InputError
from evalkit.base.random_state import fixed_seed
from evalkit.base.scores import name_of
from evalkit.evaluation.choosing.entrant import Entrant
from evalkit.evaluation.choosing.ranking import VERDICTS, Look, Place, Ranking
from evalkit.evaluation.choosing.stages import Stages
from evalkit.evaluation.choosing.standings import Standings
from evalkit.evaluation.part import Part
from evalkit.evaluation.parts.drawing import Draw, Wanted
from evalkit.evaluation.regressions import paired_gaps
from evalkit.evaluation.result import Result
from evalkit.recording.session import Session


class _Extent(NamedTuple):
    shares: list[float] = []  # noqa: RUF012  (it is never changed)
    unit: str = "samples"
    total: int = 0
    extra: float = 0.0  # of the data, that was scored beside the rounds


class Outcome:
    def __init__(
        self, names: list[Any], monitor: str, sign: int, within: float, wanted: Wanted
    ) -> None:
        self.entrants = {name: Entrant() for name in names}
        self.wanted, self.remarks = wanted, dict[str, None]()
        self._monitor, self._sign, self._within, self._extent = monitor, sign, within, _Extent()

    def begin(self, stages: Stages | None) -> None:
        self._extent = _Extent(extra=self._extent.extra)
        if stages is not None:
            whole = stages.whole
            self._extent = _Extent(stages.shares, whole.unit, len(whole.items), self._extent.extra)

    def add_work(self, plan: list[Any]) -> None:
        self._extent = self._extent._replace(extra=self._extent.extra + self._share(plan))

    def news(self, name: Any) -> tuple[Any, ...]:
        """For `take`, in another process."""
        return [*self.entrants].index(name), self.entrants[name], self._extent, self.remarks

    def take(self, news: tuple[Any, ...]) -> None:
        at, entrant, self._extent, self.remarks = news
        self.entrants[[*self.entrants][at]] = entrant

    @property
    def has_begun(self) -> bool:
        return any(it.form.is_known for it in self.entrants.values())

    def standings(self) -> Standings:
        forms = {name: it.form for name, it in self.entrants.items()}
        return Standings(forms, self._extent.shares, self._within)

    def ranking(self, complete: bool) -> Ranking:
        standings = self.standings()
        verdicts = self._verdicts(standings, complete)
        places = [self._place(name, standings, it) for name, it in verdicts.items()]
        places.sort(key=lambda it: (VERDICTS.index(it.verdict), -it.merit))
        if complete and math.isnan(places[0].score):
            raise InputError(
                f"No candidate has a number as its {self._monitor}, so none is best. Check the "
                "weights, the data and the metric for NaN."
            )
        with fixed_seed():
            results = {it.name: self._result(self.entrants[it.name]) for it in places}
        work = sum(self._share(it.plan) + (it.whole is not None) for it in self.entrants.values())
        work = (work + self._extent.extra) / len(places)
        within, remarks = self._sign * self._within, tuple(self.remarks)
        return Ranking(results, complete, work, tuple(places), self._monitor, within, remarks)

    def _verdicts(self, standings: Standings, complete: bool) -> dict[Any, str]:
        best, forms = standings.leader, standings.forms
        if self._extent.shares:
            tied = standings.not_told_apart()
        else:
            tied = [it for it in forms if self._are_alike(self.entrants[it], self.entrants[best])]
        return (
            dict.fromkeys(forms, "worse")
            | dict.fromkeys(tied, "tied")
            | dict.fromkeys([] if complete else standings.unsettled(), "open")
            | {name: "diverged" for name, it in forms.items() if it.has_diverged}
            | {name: "not scored" for name, it in forms.items() if not it.is_known}
            | {best: "best" if complete else "leads"}
        )

    def _share(self, plan: list[Any]) -> float:
        are_samples = self._extent.unit == "samples"
        return sum(len(it) if are_samples else 1 for it in plan) / (self._extent.total or 1)

    def _place(self, name: Any, standings: Standings, verdict: str) -> Place:
        entrant, best, sign, looks = self.entrants[name], standings.leader, self._sign, []
        form, top = entrant.form, standings.forms[best]
        for at in range(min(len(form.rounds), len(top.rounds)) if name != best else 0):
            gap = standings.gap(name, best, at).value
            gap = sign * gap + 0.0 if math.isfinite(gap) else math.nan  # which is never -0
            looks.append(Look(self._extent.shares[at], gap, standings.margin(name, best, at)))
        if form.whole is not None and top.whole is not None:
            looks.append(Look(1.0, sign * (form.whole - top.whole) + 0.0, 0.0))
        if form.whole is not None:
            score, share = form.whole, 1.0
        else:
            score = form.rounds[-1].value if form.rounds else math.nan
            share = self._share(entrant.plan)
        has_gap = looks and not math.isnan(looks[-1].difference)
        merit = sign * looks[-1].difference if has_gap else -math.inf
        return Place(name, sign * score, share, verdict, merit, looks)

    def _result(self, entrant: Entrant) -> Result:
        if entrant.whole is not None:
            return entrant.whole
        if entrant.last is None:
            with Session(auto=False) as nothing:
                pass
            return Result({}, 0, 0, nothing, complete=False, notes=("It has not been scored.",))
        draw = Draw(None, self._extent.unit, self._extent.total, entrant.plan)
        return entrant.result(Part(self.wanted, draw, is_timed=False))

    def _are_alike(self, ours: Entrant, theirs: Entrant) -> bool:
        """By their results on the whole data, or without a paired test, by `within`."""
        if not (ours.whole and theirs.whole and ours.path):
            return False
        gaps = {}
        with contextlib.suppress(InputError):  # a stream may give other samples each time
            gaps = paired_gaps(ours.whole, theirs.whole)
        gap = gaps.get(name_of(ours.path))
        difference = abs((ours.form.whole or 0.0) - (theirs.form.whole or 0.0))
        return difference <= (self._within if gap is None else gap.margin(0.025))
