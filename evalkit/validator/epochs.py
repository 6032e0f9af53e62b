"""One validation after another: what the metrics remember goes from each to the next."""

import dataclasses
from typing import Any

from evalkit.evaluation.evaluate import as_wanted
from evalkit.evaluation.parts.wrappers import IN_THE_WRAPPER
from evalkit.evaluation.result import Result
from evalkit.pool.history import from_inside, to_inside
from evalkit.pool.metric_set import MetricSet, is_builder
from evalkit.pool.partial_result import sendable
from evalkit.validator.snapshot import Moment, Task
from evalkit.workers import pickling

Histories = dict[str, bytes]  # by the metric's name; pickled, as the owner only passes them on


def validate(task: Task | Moment, before: Histories) -> tuple[Result, Histories]:
    plain = dataclasses.replace(task.evaluation, metrics=_copyable(task.evaluation.metrics))
    evaluation = as_wanted(plain, plain.batches, task.wanted)
    inside = IN_THE_WRAPPER if evaluation.part else ()
    history = {name: to_inside(pickling.loads(it), inside) for name, it in before.items()}
    with task.around() as more:
        result = dataclasses.replace(evaluation, history=history).run(None)
    result.metrics.update(more)
    history = {name: from_inside(it, inside) for name, it in history.items()}
    return result, {name: pickling.dumps(it) for name, it in sendable(history).items() if it}


def _copyable(metrics: Any) -> Any:
    """A history is read off a copy, and a pool would use a builder's metrics themselves."""
    if not is_builder(metrics):
        return metrics
    built = MetricSet.of(metrics)
    return built.templates if built.can_be_copied() else lambda: built.templates


class Memory:
    """In the owner's process, so that it outlasts the validator's."""

    def __init__(self) -> None:
        self.histories: Histories = {}
        self._members: dict[str, Any] = {}

    def of(self, members: dict[str, Any]) -> Histories:
        """A metric that the user has put in another's place starts without its history."""
        old, self._members = self._members, members
        self.histories = {k: it for k, it in self.histories.items() if old.get(k) is members.get(k)}
        return self.histories


def members_of(metrics: Any) -> dict[str, Any]:
    return {} if is_builder(metrics) else dict(metrics.items())
