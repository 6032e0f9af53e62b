"""The best of the scores that come in late, and when to stop waiting for a better one."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.base.files import write_atomically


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

    def note_beside_the_weights(self) -> None:
        note = {self.monitor: self.score, "step": self.step}
        write_atomically(f"{self.path}.json", json.dumps(note).encode())

    def recall(self) -> None:
        """Read that note, so that a resumed run cannot write worse weights over the best."""
        if not os.path.exists(self.path):
            return
        try:
            note = json.loads(Path(f"{self.path}.json").read_bytes())
            self.score, self.step = float(note[self.monitor]), note["step"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path} holds the best weights of an earlier run, and {self.path}.json does "
                f"not give their {self.monitor}. Pass another path=, so that they are kept."
            ) from None

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.since >= self.patience
