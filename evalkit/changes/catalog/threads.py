import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from evalkit.base.system.machine import usable_cores
from evalkit.changes.change import Alters, Call, Change, Code, Job


class Threads(Change):
    """How many threads torch computes with."""

    name, alters, kind_of_finding = "threads", Alters.ROUNDING, "oversubscription"
    is_setting = can_be_tuned = False

    @classmethod
    def values(cls, job: Job) -> Iterable[int]:
        is_crowded = job.device.type == "cpu" and torch.get_num_threads() > usable_cores()
        return [usable_cores()] if is_crowded else []

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        before = torch.get_num_threads()
        try:
            torch.set_num_threads(self.value)
            yield call
        finally:
            torch.set_num_threads(before)

    def code(self, device: str) -> Code:
        return Code(f"torch.set_num_threads({self.value})")
