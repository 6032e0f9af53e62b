"""The best of the scores that come in late, and when to stop waiting for a better one."""

import io
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.base.scores import not_a_score
from evalkit.base.system.files import write_atomically
from evalkit.metrics.names import ScoreNames
from evalkit.pool.metric_set import is_builder


class Best:
    score: float | None = None
    step: int | None = None
    path = ""  # of its weights
    is_known = True  # that the monitor is a score
    samples = ""  # which its scores are of, unless of all. A score of others does not count.
    since = 0  # validations that were no better

    def __init__(
        self,
        metrics: Any,
        monitor: str | None,
        mode: str | None,
        patience: int | None,
        bare_keys: bool = False,
    ) -> None:
        if monitor is not None:
            names = ScoreNames(metrics() if is_builder(metrics) else metrics, bare_keys)
            self.is_known = names.check(monitor)
            mode = mode or names.mode(monitor)
        self.monitor, self.mode = monitor, one_of("mode", mode or "min", ("min", "max"))
        self._patience = None if patience is None else whole_number("patience", patience)
        if patience is not None and monitor is None:
            raise InputError("patience= needs a score to watch. Pass monitor= too.")

    def is_beaten_by(self, scores: Mapping[str, Any], step: int) -> bool:
        if self.monitor is None:
            return False
        if self.monitor not in scores:
            raise InputError(not_a_score(f"monitor={self.monitor!r}", scores))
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
        return self._patience is not None and self.since >= self._patience


class BestFile(Best):
    """Keeps the best `state_dict` at `path`, with a note of its score beside it."""

    _is_this_runs = False  # what is at the path; a resumed run cannot be sure of that

    def begin(self, resumes: bool) -> None:
        """A resumed run reads the note, so that it cannot write worse weights over the best."""
        if not resumes:
            self.forget()
            self._is_this_runs = False
        elif self.score is None and os.path.exists(self.path):
            try:
                note = json.loads(Path(f"{self.path}.json").read_bytes())
                if note.get("samples", "") == self.samples:
                    self.score, self.step = float(note[self.monitor]), note["step"]
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                raise InputError(
                    f"{self.path} holds the best weights of an earlier run, and {self.path}.json "
                    f"does not give their {self.monitor}. Pass another path= to keep them."
                ) from None

    def save(self, weights: dict[str, Any]) -> None:
        torch.save(weights, file := io.BytesIO())
        if not self._is_this_runs:  # what another run has left there moves aside
            aside = unused(self.path, lambda it: os.path.exists(it) or os.path.exists(f"{it}.json"))
            for suffix in ("", ".json"):
                if os.path.isfile(self.path + suffix):
                    os.rename(self.path + suffix, aside + suffix)
            self._is_this_runs = True
        write_atomically(self.path, file.getbuffer())
        note: dict[Any, Any] = {self.monitor: self.score, "step": self.step}
        note |= {"samples": self.samples} if self.samples else {}
        write_atomically(f"{self.path}.json", json.dumps(note).encode())


def unused(path: str, exists: Callable[[str], bool]) -> str:
    """`path`, or else the first of its versions that is free, such as best-v1.pt."""
    stem, suffix = os.path.splitext(path)
    versions = (f"{stem}-v{number}{suffix}" for number in itertools.count(1))
    return next(it for it in itertools.chain([path], versions) if not exists(it))
