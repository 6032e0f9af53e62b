"""What one or more scorers have so far, and how that becomes the scores."""

import functools
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from evalkit.pool.messages import Purpose
from evalkit.timing.phases import Phase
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

    @classmethod
    def merged(cls, parts: Iterable["PartialResult"], purpose: Purpose) -> "PartialResult":
        """The parts as one. They are used up."""
        whole = cls()
        for part in parts:
            whole.scores |= part.scores
            whole.failures |= part.failures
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
                self.score(name, state, purpose)
        self.states = {}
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


def timed_compute(name: str, purpose: Purpose) -> AbstractContextManager[None]:
    return nullcontext() if purpose == "peek" else metric_phase("compute", name)
