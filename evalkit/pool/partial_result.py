"""What one or more scorers have so far, and how that becomes the scores."""

import contextlib
import functools
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from evalkit.batches.cloning import clone
from evalkit.batches.packing import Uncopyable
from evalkit.pool.history import History, Outline, changes, outline
from evalkit.pool.messages import Purpose
from evalkit.timing.phases import Phase
from evalkit.workers import pickling
from evalkit.workers.failure import Failure
from evalkit.workers.threads import Modes

metric_phase = functools.lru_cache(maxsize=4096)(Phase)


def add_samples(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


@dataclass
class PartialResult:
    states: dict[str, Any] = field(default_factory=dict)  # copies of the metrics that can merge
    scores: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    samples: int | None = 0
    batches: int = 0
    cost: float = 0.0  # seconds of work that collecting this took
    taken: dict[str, Outline] = field(default_factory=dict)  # of the states that may remember
    history: dict[str, History] = field(default_factory=dict)  # which its scorer has too
    merged_history: dict[str, History] = field(default_factory=dict)  # which no scorer has
    interim: dict[str, History] = field(default_factory=dict)  # what `compute` added to that

    @classmethod
    def merged(cls, parts: Iterable["PartialResult"], purpose: Purpose) -> "PartialResult":
        """The parts as one. They are used up."""
        whole = cls()
        for part in parts:
            whole.scores |= part.scores
            whole.failures |= part.failures
            whole.taken = part.taken | whole.taken
            whole.history |= part.history
            whole.samples = add_samples(whole.samples, part.samples)
            whole.batches += part.batches
            whole.cost += part.cost
            for name, state in part.states.items():
                if whole.states.setdefault(name, state) is not state:
                    whole._attempt(name, purpose, whole.states[name].merge, state)
        return whole

    def finished(self, purpose: Purpose) -> "PartialResult":
        """With every state turned into a score."""
        for name, state in self.states.items():
            if self.batches and name not in self.failures:
                before = emptied(state) if name in self.taken and purpose == "compute" else None
                self.score(name, state, purpose)
                if name in self.taken and name in self.scores:
                    after = emptied(state)
                    self.merged_history[name] = _lasting(self.taken[name], state, after)
                    self.interim[name] = changes_between(before, after)
        self.states, self.taken = {}, {}
        return self

    def score(self, name: str, metric: Any, purpose: Purpose) -> None:
        value = self._attempt(name, purpose, metric.compute)
        if name not in self.failures:
            self.scores[name] = value

    def _attempt(self, name: str, purpose: Purpose, step: Any, *args: Any) -> Any:
        began = time.perf_counter()
        try:
            with timed_compute(name, purpose), Modes().applied():
                return step(*args)
        except Exception as error:  # a peek leaves it out, and `compute` raises it
            self.failures[name] = Failure.of(error)
            return None
        finally:
            self.cost += time.perf_counter() - began


def emptied(metric: Any) -> Any:
    """A copy with only what `reset` leaves, or None if that fails, as the real one will report."""
    with contextlib.suppress(Exception), Modes().applied():
        twin = clone(metric, strict=False)
        twin.reset()
        return twin
    return None


def changes_between(before: Any, after: Any) -> History:
    return [] if before is None or after is None else changes(outline(before), after)


def _lasting(taken: Outline, metric: Any, empty: Any) -> History:
    """Its history, less what `reset` clears anyway, which would go to every worker and rank."""
    history = changes(taken, metric)
    if empty is not None:
        lasting, values = changes(taken, empty), {it.path: it.value for it in history}
        # A reset that makes new values, as by counting itself, has yet to run on the whole.
        alike = (it for it in lasting if it.path in values)
        if sum(outline(it.value) == outline(values[it.path]) for it in alike) == len(lasting):
            return lasting
    return clone(history, strict=False)


def sendable(histories: dict[str, History]) -> dict[str, History]:
    """Without the values that cannot leave this process, such as an open file."""

    def can_go(value: object) -> bool:
        with contextlib.suppress(Uncopyable):
            return bool(pickling.dumps(value))
        return False

    return {name: list(filter(can_go, history)) for name, history in histories.items()}


def timed_compute(name: str, purpose: Purpose) -> AbstractContextManager[None]:
    return nullcontext() if purpose == "peek" else metric_phase("compute", name)
