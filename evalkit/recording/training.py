"""Tells training steps from validation: a step is training if a backward pass reaches it."""

from time import perf_counter_ns

import numpy as np

from evalkit.timing.labels import LABELS, code_of
from evalkit.timing.record import IMPORTS, TRAINING, Label, Rows


class TrainingClock:
    """The stretches of a run that were training, each from a fetch to an optimiser step."""

    def __init__(self) -> None:
        self._stretches: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._stretches)

    def backward(self, step_began: int, follows_training: bool) -> None:
        if self._stretches and (follows_training or step_began <= self._stretches[-1][1]):
            self.extend()
        else:
            self._stretches.append([step_began, perf_counter_ns()])

    def extend(self) -> None:
        if self._stretches:
            self._stretches[-1][1] = perf_counter_ns()

    def _edges(self) -> Rows:
        return np.array([[-1, -1], *self._stretches], np.int64).T

    def count_before(self, times: Rows) -> Rows:
        """How many stretches had begun by each time."""
        return np.searchsorted(self._edges()[0], times, side="right") - 1

    def covers(self, times: Rows) -> Rows:
        return times <= self._edges()[1][self.count_before(times)]

    def relabel(self, rows: Rows) -> None:
        """Move what was recognised in training into the `training` row. Explicit phases stay."""
        if not self._stretches:
            return
        inside = self.covers(rows["end"])
        for code in np.unique(rows["label"][inside]).tolist():
            label = LABELS[code]
            if label.source != "explicit" and label != IMPORTS:
                training = code_of(Label(TRAINING, source=label.source))
                rows["label"][inside & (rows["label"] == code)] = training
