import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from evalkit.changes.change import Alters, Call, Change, Code, Job


class NoGrad(Change):
    """Record no graph. `evaluate` never does, so this is only for other loops."""

    name, default, alters = "no_grad", False, Alters.ROUNDING  # attention may take a faster path
    is_setting = can_be_tuned = False
    kind_of_finding = "gradients"

    @classmethod
    def values(cls, job: Job) -> Iterable[bool]:
        return [True] if job.with_grad else []

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        yield torch.no_grad()(call)

    def code(self, device: str) -> Code:
        return Code(around="with torch.no_grad():\n    ...")
