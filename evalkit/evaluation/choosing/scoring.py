"""Scores a candidate on one more round of the data, or on all of it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.errors import BackgroundError
from evalkit.base.random_state import fixed_seed
from evalkit.base.scores import Keys, singles
from evalkit.evaluation.choosing.entrant import Entrant
from evalkit.evaluation.choosing.stages import Round, Stages
from evalkit.evaluation.choosing.tallies import ByBlock, Resumed, twin
from evalkit.evaluation.evaluate import as_wanted
from evalkit.evaluation.loop import Evaluation, Report
from evalkit.evaluation.part import Part
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.evaluation.parts.gaps import LeftOutScores
from evalkit.evaluation.parts.tally import Entry
from evalkit.evaluation.parts.wrappers import Keyed
from evalkit.evaluation.result import Result
from evalkit.metrics.names import ScoreNames
from evalkit.pool.metric_set import MetricSet

_ROUNDING = 2e-5  # of a float32 score
_MOST_SHIFT = 0.1  # standard errors, by which other batches may move a score


class Trial(NamedTuple):
    is_telling: bool  # it is not if the model has diverged, or is right on every sample
    needs_own_batches: bool  # the score depends on which samples share a batch
    plan: list[Any]


@dataclass(frozen=True)
class Monitor:
    name: str
    sign: int  # at which more is better
    names: ScoreNames

    def read(self, scores: dict[str, Any]) -> tuple[Keys, float]:
        path = self.names.path_of(self.name, scores)
        return path, float(dict(singles(scores))[path])


@dataclass(frozen=True)
class _Round(Part):
    """Leaves the scores as they are, since they are the metrics' states."""

    entries: dict[int, Entry] = field(default_factory=dict)

    def result(self, plain: Result, entries: dict[int, Entry], interrupted: bool) -> Result:
        self.entries.update(entries)
        return plain


class Scoring:
    """`plain` is the run of the whole data, and `given` its batches as the user passed them."""

    def __init__(
        self, plain: Evaluation, given: Any, wanted: Wanted, monitor: Monitor, stages: Stages | None
    ) -> None:
        self._plain, self._given, self._wanted = plain, given, wanted
        self._monitor, self._stages = monitor, stages
        self._owners = monitor.names.sources(monitor.name)  # the metrics that it may come from
        # Blocks of whole batches suit any metric, but take a second copy, and smaller batches.
        self._in_blocks = True
        if stages is not None:
            self._metrics = MetricSet.of(plain.metrics).checked_for_merging()

    def whole(self, entrant: Entrant, model: Any, report: Report | None) -> None:
        """Without rounds, only the results themselves can tell the candidates apart."""
        wanted = self._wanted if self._stages else dataclasses.replace(self._wanted, intervals=True)
        plain = dataclasses.replace(self._plain, model=model)
        result = as_wanted(plain, self._given, wanted).run(report)
        entrant.path, value = self._monitor.read(result.metrics)
        entrant.whole, entrant.form.whole = result, self._monitor.sign * value

    def try_out(self, model: Any) -> Trial:
        """Scores the first round in full batches and in blocks, and keeps the better way."""
        plain, in_blocks = Entrant(), Entrant()
        for entrant, self._in_blocks in ((plain, False), (in_blocks, True)):
            self.round(entrant, model, None)
        first, second = plain.form.rounds[0], in_blocks.form.rounds[0]
        self._in_blocks = not len(first.sizes)
        error = second.error() if self._in_blocks else first.error()
        slack = max(_ROUNDING * abs(first.value), _MOST_SHIFT * error if error < math.inf else 0)
        needs_own_batches = abs(first.value - second.value) > slack
        return Trial(
            needs_own_batches or 0 < error < math.inf,
            needs_own_batches,
            plain.plan + in_blocks.plan,
        )

    def round(self, entrant: Entrant, model: Any, report: Report | None) -> None:
        form, sign = entrant.form, self._monitor.sign
        try:
            found = self._scored(entrant, model, report)
        except BackgroundError:  # a metric may refuse an output of NaN
            if not _has_diverged(model):
                raise
            found = _unknown(math.nan)
        form.has_diverged = not math.isfinite(found.value) and _has_diverged(model)
        form.rounds.append(found._replace(value=sign * found.value, without=sign * found.without))

    def _scored(self, entrant: Entrant, model: Any, report: Report | None) -> LeftOutScores:
        assert self._stages is not None
        this = self._stages.round(len(entrant.form.rounds), self._in_blocks)
        self._run(entrant, model, this, report)
        with fixed_seed():
            return self._evidence(entrant, this.draw.unit == "batches")

    def _new(self, name: str, by_block: bool) -> Any:
        (metric := twin(self._metrics.templates[name])).reset()
        if by_block:
            return Keyed(ByBlock(metric, name in self._metrics.mergeable), False)
        return Keyed(metric, self._wanted.intervals)

    def _run(self, entrant: Entrant, model: Any, this: Round, report: Report | None) -> None:
        """A metric that merges scores each round apart. Any other goes on from where it was."""
        if not (start := len(entrant.plan)):
            entrant.states = {name: self._new(name, False) for name in self._metrics.templates}
            owners = self._owners if self._in_blocks else ()
            entrant.by_block = {name: self._new(name, True) for name in owners}
        places = {name: (entrant.states, name) for name in entrant.states}
        places |= {f"{name} (blocks)": (entrant.by_block, name) for name in entrant.by_block}
        jobs = {}
        for label, (kept, name) in places.items():
            merges, by_block = name in self._metrics.mergeable, kept is entrant.by_block
            numbers = this.blocks if by_block else range(start, start + len(this.blocks))
            jobs[label] = Resumed(
                self._new(name, by_block) if merges else kept[name], numbers, merges
            )
        part = _Round(self._wanted, this.draw)
        changes = {"model": model, "batches": this.draw.batches, "metrics": jobs, "part": part}
        result = dataclasses.replace(self._plain, **changes, auto=False).run(report, False)
        for label, (kept, name) in places.items():
            if name in self._metrics.mergeable:
                kept[name].merge(result.metrics[label])
            else:
                kept[name] = result.metrics[label]
        entrant.add(result, this, part.entries)

    def _evidence(self, entrant: Entrant, are_batches: bool) -> LeftOutScores:
        try:
            found = {name: entrant.score(name) for name in self._owners}
            path, value = self._monitor.read({name: it[0] for name, it in found.items()})
        except Exception:  # on so few samples a class may be missing, and with it a key
            return _unknown(math.nan)
        owner, self._owners = path[0], [path[0]]
        if not self._in_blocks:
            return entrant.by_sample(path, value, found[owner][1], are_batches) or _unknown(value)
        entrant.by_block = {owner: entrant.by_block[owner]}
        return entrant.by_block[owner].given.left_out(path, value, entrant.blocks())


def _unknown(value: float) -> LeftOutScores:
    return LeftOutScores(value, np.empty(0), np.empty(0))


def _has_diverged(model: Any) -> bool:
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return not all(it.isfinite().all() for it in weights)
