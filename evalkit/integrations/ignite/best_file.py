"""The file of a run's best weights, and the note of their score beside it."""

import io
import json
import os
from pathlib import Path
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.base.system.files import write_atomically
from evalkit.integrations.best_so_far import BestSoFar, unused


class BestFile:
    def __init__(self, best: BestSoFar) -> None:
        self._best = best
        self._is_this_runs = False  # what is at the path; a resumed run cannot be sure of that

    def begin(self, resumes: bool) -> None:
        """A resumed run reads the note, so that it cannot write worse weights over the best."""
        best, self._is_this_runs = self._best, resumes and self._is_this_runs
        if not resumes:
            best.forget()
        elif best.score is None and os.path.exists(best.path):
            try:
                note = json.loads(Path(f"{best.path}.json").read_bytes())
                best.score, best.step = float(note[best.monitor]), note["step"]
            except (OSError, ValueError, KeyError, TypeError):
                raise InputError(
                    f"{best.path} holds the best weights of an earlier run, and {best.path}.json "
                    f"does not give their {best.monitor}. Pass another path= to keep them."
                ) from None

    def save(self, weights: dict[str, Any]) -> None:
        best = self._best
        torch.save(weights, file := io.BytesIO())
        if not self._is_this_runs:
            self._move_aside()
            self._is_this_runs = True
        write_atomically(best.path, file.getbuffer())
        note = {best.monitor: best.score, "step": best.step}
        write_atomically(f"{best.path}.json", json.dumps(note).encode())

    def _move_aside(self) -> None:
        """What another run has left there."""
        path = self._best.path
        aside = unused(path, lambda it: os.path.exists(it) or os.path.exists(f"{it}.json"))
        for suffix in ("", ".json"):
            if os.path.isfile(path + suffix):
                os.rename(path + suffix, aside + suffix)
