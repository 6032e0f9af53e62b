"""One candidate's metrics over the rounds, and what they say so far."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evalkit.base.scores import Detailed, Keys
from evalkit.batches.walking import Path
from evalkit.evaluation.choosing.stages import Round
from evalkit.evaluation.choosing.standings import Form
from evalkit.evaluation.choosing.tallies import twin
from evalkit.evaluation.part import Part, unwrapped
from evalkit.evaluation.parts.blocks import Split
from evalkit.evaluation.parts.evidence import Samples
from evalkit.evaluation.parts.gaps import LeftOutScores
from evalkit.evaluation.parts.means import Columns
from evalkit.evaluation.parts.tally import Entry
from evalkit.evaluation.parts.wrappers import peeking
from evalkit.evaluation.result import Result
from evalkit.metrics.names import directions
from evalkit.pool.partial_result import add_samples
from evalkit.workers.failure import describe
from evalkit.workers.threads import Modes


@dataclass
class Entrant:
    form: Form = field(default_factory=Form)
    states: dict[str, Any] = field(default_factory=dict)  # its wrapped metrics
    by_block: dict[str, Any] = field(default_factory=dict)  # the monitored one, if it needs that
    plan: list[Any] = field(default_factory=list)
    block_of: list[int] = field(default_factory=list)  # each of those batches
    entries: dict[int, Entry] = field(default_factory=dict)  # by batch
    last: Result | None = None  # the last round's, with the counts of all
    whole: Result | None = None
    path: Keys | None = None  # to the monitored score in that

    @property
    def batches(self) -> int:
        return len(self.plan) + (self.whole.batches if self.whole else 0)

    def add(self, result: Result, this: Round, entries: dict[int, Entry]) -> None:
        start, before = len(self.plan), self.last.samples if self.last else 0
        self.plan += this.draw.plan or ()
        self.block_of += this.blocks
        self.entries |= {start + at: it for at, it in sorted(entries.items())}
        samples = add_samples(before, result.samples)
        self.last = dataclasses.replace(result, metrics={}, samples=samples, batches=len(self.plan))

    def score(self, name: str, with_blocks: bool = False) -> tuple[Any, dict[Path, Detailed]]:
        """Of one metric, from a copy, since its `compute` may change it."""
        details: dict[Path, Detailed] = {}
        with Modes().applied(), contextlib.nullcontext() if with_blocks else peeking():
            return unwrapped(twin(self.states[name]).compute(), details, (name,)), details

    def by_sample(
        self, path: Keys, value: float, details: dict[Path, Detailed], are_batches: bool
    ) -> LeftOutScores | None:
        """None unless the metric knows what each sample adds to it."""
        samples = Samples(self.entries, are_batches)
        owner = next(it for it in details if it == path[: len(it)])
        inner = path[len(owner) :]
        if (terms := Columns(samples, details[owner]).terms(inner, value)) and not terms.by_batch:
            return terms.left_out(value, samples.each_group)
        found = self.score(path[0], with_blocks=True)[1][owner].left_out
        if found is None or found.unsplit != frozenset() or inner not in found.trusted:
            return None
        without = (found.without.get(it, {inner: value}) for it in samples.dealt.names.tolist())
        each = np.array([it.get(inner, math.nan) for it in without])
        return LeftOutScores(value, each, samples.dealt.sizes)

    def blocks(self) -> Split:
        sizes = [len(it.keys) for it in self.entries.values()]
        return Split(np.repeat(self.block_of, sizes))

    def result(self, part: Part) -> Result:
        """Of all its rounds. A metric that cannot be computed on so few samples is left out."""
        assert self.last is not None
        scores, notes = {}, []
        is_plain = not part.wanted.watches_samples
        for name, state in self.states.items():
            try:
                with Modes().applied(), peeking() if is_plain else contextlib.nullcontext():
                    scores[name] = twin(state).compute()
            except Exception as error:
                notes.append(f"No score for {name} on this part: {describe(error)}")
        plain = dataclasses.replace(
            self.last, metrics=scores, _directions=directions(self.states, scores)
        )
        found = part.result(plain, self.entries, interrupted=False)
        return dataclasses.replace(found, notes=(*notes, *found.notes))
