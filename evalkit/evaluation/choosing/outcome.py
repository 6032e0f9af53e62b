"""All that a contest has found so far, and the ranking that follows from it."""

import contextlib
import math
from typing import Any, NamedTuple

from evalkit.base.errors import InputError
from evalkit.base.random_state import fixed_seed
from evalkit.evaluation.choosing.entrant import Entrant
from evalkit.evaluation.choosing.ranking import Look, Place, Ranking
from evalkit.evaluation.choosing.stages import Stages
from evalkit.evaluation.choosing.standings import Standings
from evalkit.evaluation.part import Part
from evalkit.evaluation.parts.drawing import Draw, Wanted
from evalkit.evaluation.parts.gaps import Gap
from evalkit.evaluation.parts.score_trees import numbers_in
from evalkit.evaluation.parts.versus import check_alike, paired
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
        return (
            "entrant",
            [*self.entrants].index(name),
            self.entrants[name],
            self._extent,
            self.remarks,
        )

    def take(self, news: tuple[Any, ...]) -> None:
        _, at, entrant, self._extent, self.remarks = news
        self.entrants[[*self.entrants][at]] = entrant

    @property
    def has_begun(self) -> bool:
        return any(it.form.is_known for it in self.entrants.values())

    def standings(self) -> Standings:
        forms = {name: it.form for name, it in self.entrants.items()}
        return Standings(forms, self._extent.shares, self._within)

    def ranking(self, complete: bool) -> Ranking:
        standings = self.standings()
        best = standings.leader
        with fixed_seed():
            results = {name: self._result(it) for name, it in self.entrants.items()}
        unsettled = [] if complete else standings.unsettled()
        if self._extent.shares:
            tied = standings.not_told_apart()
        else:
            tied = [it for it in results if it != best and self._are_alike(it, best)]
        places = [
            self._place(
                name,
                standings,
                "open" if name in unsettled else "tied" if name in tied else "worse",
            )
            for name in results
        ]
        places.sort(key=lambda it: (it.name != best, it.verdict == "worse", -it.merit))
        places[0] = places[0]._replace(verdict="best" if complete else "leads")
        work = sum(self._share(it.plan) + (it.whole is not None) for it in self.entrants.values())
        return Ranking(
            {it.name: results[it.name] for it in places},
            complete,
            (work + self._extent.extra) / len(places),
            tuple(places),
            self._monitor,
            self._sign * self._within,
            tuple(self.remarks),
        )

    def _share(self, plan: list[Any]) -> float:
        are_samples = self._extent.unit == "samples"
        return sum(len(it) if are_samples else 1 for it in plan) / (self._extent.total or 1)

    def _place(self, name: Any, standings: Standings, verdict: str) -> Place:
        entrant, best, sign, looks = self.entrants[name], standings.leader, self._sign, []
        form, top = entrant.form, standings.forms[best]
        for at in range(min(len(form.rounds), len(top.rounds)) if name != best else 0):
            gap = standings.gap(name, best, at)
            value = sign * gap.value if math.isfinite(gap.value) else math.nan
            looks.append(Look(self._extent.shares[at], value, standings.margin(gap, at)))
        if form.whole is not None and top.whole is not None:
            looks.append(Look(1.0, sign * (form.whole - top.whole) + 0.0, 0.0))
        last = form.rounds[-1].value if form.rounds else math.nan
        score, share = (
            (last, self._share(entrant.plan)) if form.whole is None else (form.whole, 1.0)
        )
        merit = sign * looks[-1].difference if looks else math.nan
        verdict = "diverged" if form.has_diverged else verdict
        return Place(
            name, sign * score, share, verdict, -math.inf if merit != merit else merit, looks
        )

    def _result(self, entrant: Entrant) -> Result:
        if entrant.whole is not None:
            return entrant.whole
        if entrant.last is None:
            with Session(auto=False) as nothing:
                pass
            return Result({}, 0, 0, nothing, complete=False, notes=("It has not been scored.",))
        draw = Draw(None, self._extent.unit, self._extent.total, entrant.plan)
        return entrant.result(Part(self.wanted, draw, is_timed=False))

    def _are_alike(self, name: Any, best: Any) -> bool:
        """By their results on the whole data, or without a paired test, by `within`."""
        ours, theirs = (self.entrants[it] for it in (name, best))
        if ours.whole is None or theirs.whole is None or ours.path is None:
            return False
        values = [numbers_in(it.metrics).get(ours.path) for it in (ours.whole, theirs.whole)]
        gap = abs((ours.form.whole or 0.0) - (theirs.form.whole or 0.0))
        with contextlib.suppress(InputError):
            check_alike(ours.whole, theirs.whole)
            scores: Any = tuple(values)
            if None not in scores and not isinstance(
                pair := paired(ours.whole, theirs.whole, ours.path, scores), str
            ):
                return gap <= Gap.between(*pair).margin(0.025)
        return gap <= self._within
