"""The best of the scores that come in late, and when to stop waiting for a better one."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.integrations.score_names import ScoreNames
from evalkit.pool.metric_set import is_builder


def mode_for(monitor: str | None, mode: str | None, metrics: Any) -> str:
    """The user's `mode`, or else the one that the metric declares."""
    if mode is not None or monitor is None:
        return mode or "min"
    metrics = metrics() if is_builder(metrics) else metrics
    if not (direction := ScoreNames(metrics).direction(monitor)):
        raise InputError(
            f"No metric says whether more of {monitor!r} is better, so the best weights cannot be "
            "chosen. Pass mode='max' if more is better, or mode='min' if less is."
        )
    return "max" if direction > 0 else "min"


def unused(path: str, exists: Callable[[str], bool] = os.path.exists) -> str:
    """`path`, or else the first of its versions that is free, such as best-v1.pt."""
    stem, suffix = os.path.splitext(path)
    versions = (f"{stem}-v{number}{suffix}" for number in itertools.count(1))
    return next(it for it in itertools.chain([path], versions) if not exists(it))


@dataclass
class BestSoFar:
    monitor: str | None
    mode: str
    patience: int | None
    score: float | None = None
    step: int | None = None
    path: str = ""  # of its checkpoint
    since: int = 0  # validations that were no better

    def __post_init__(self) -> None:
        one_of("mode", self.mode, ("min", "max"))
        if self.patience is not None:
            whole_number("patience", self.patience)
            if self.monitor is None:
                raise InputError("patience= needs a score to watch. Pass monitor= too.")

    def is_beaten_by(self, scores: Mapping[str, Any], step: int) -> bool:
        if self.monitor is None:
            return False
        if self.monitor not in scores:
            raise InputError(
                f"monitor={self.monitor!r} is not a score. Choose one of: {', '.join(scores)}."
            )
        score, sign = float(scores[self.monitor]), 1 if self.mode == "max" else -1
        if math.isnan(score) or (self.score is not None and sign * score <= sign * self.score):
            self.since += 1
            return False
        self.score, self.step, self.since = score, step, 0
        return True

    def forget(self) -> None:
        self.score, self.step, self.since = None, None, 0

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.since >= self.patience
