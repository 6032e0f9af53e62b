"""A validator inside a framework's training run, whose scores come after training has moved on."""

import contextlib
import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.base.scores import not_a_score
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.validator.result import StepResult
from evalkit.validator.snapshot import Task
from evalkit.validator.timings import Timings
from evalkit.validator.validator import Validator

_OWN_OPTIONS = ("max_pending", "when_full", "threads", "distributed")
_VALUES = 16  # of each parameter. Other weights differ nearly everywhere.


@dataclass
class Moment:
    """Where training was when the weights were copied."""

    step: int
    epoch: float
    is_extra: bool = False  # of the whole data after a run of parts, so it chooses nothing
    checkpoint: Any = None  # what the framework would save beside those weights


@dataclass
class _FirstBatch:
    batches: Any

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.batches, 1)


class LateScores(Validator):
    """`options` are `BackgroundValidator`'s. `describe` gets those that are for `task_of`.

    By default it takes no head start, since a framework decides by these scores when to stop.
    """

    def __init__(
        self, describe: Callable[..., Task], options: dict[str, Any], timings: Timings | None = None
    ) -> None:
        self.pending: deque[Moment] = deque()
        self.timings = timings or Timings(is_training=True)
        own = {name: it for name, it in options.items() if name in _OWN_OPTIONS}
        others = {name: it for name, it in options.items() if name not in own}
        super().__init__(lambda: describe(**others), **own)

    def take(self, step: int, epoch: float, whole: bool = False) -> Moment | None:
        """Submit the weights as they are now. None if the step was skipped."""
        with self.timings.pausing():
            if not self.submit(step, whole=whole):
                return None
        self.pending.append(Moment(step, epoch, whole))
        return self.pending[-1]

    def check_name(self, monitor: str, names: Callable[[dict[str, Any]], Collection[str]]) -> None:
        """Before training, by one batch. If that lacks the score, a whole validation decides."""

        def check() -> None:
            task = self._describe()
            first = dataclasses.replace(
                task.evaluation, batches=_FirstBatch(task.evaluation.batches)
            )
            scores = self._owned.try_out(task._replace(evaluation=first, wanted=Wanted()))
            if scores is None or monitor not in names(scores):
                scores = self._owned.try_out(task)
            if scores is not None and monitor not in names(scores):
                raise InputError(not_a_score(f"monitor={monitor!r}", names(scores)))

        self._on_rank_zero(check)

    def arrived(self, wait: bool = False) -> Iterator[tuple[StepResult, Moment]]:
        with self.timings.pausing():
            results = self.wait() if wait else self.finished()
        return ((result, self.pending.popleft()) for result in results)

    def close(self) -> None:
        with self.timings.pausing():
            was_open = self._is_open
            super().close()
        if was_open and self._local and self._local.tally.passes and self._local.tally.obstacle:
            logging.getLogger("evalkit").warning("evalkit: %s", self)


@contextlib.contextmanager
def rewound(state: Any, **counters: Any) -> Iterator[None]:
    """Loggers read their step from the framework's state, so it goes back while they run."""
    now = {name: getattr(state, name) for name in counters}
    vars(state).update(counters)
    try:
        yield
    finally:
        vars(state).update(now)


@torch.no_grad()
def glance_at(model: torch.nn.Module) -> Any:
    """Its parts, flags and a few values, which show whether a hook has swapped its weights."""
    parts = [(name, id(part)) for name, part in model.named_modules()]
    flags = {k: it for k, it in vars(model).items() if isinstance(it, bool) and k != "training"}
    dense = (it for it in model.parameters() if not torch.nn.parameter.is_lazy(it))
    values = [it.reshape(-1)[:_VALUES].float().nan_to_num().tolist() for it in dense]
    return parts, flags, values
