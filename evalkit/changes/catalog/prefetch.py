from collections.abc import Iterable
from typing import Any

from evalkit.base.checks import whole_number
from evalkit.changes.change import Alters, Change, Code, Job


class Prefetch(Change):
    """The option of `evaluate`, which loads this many batches ahead on a thread."""

    name, default, alters, phase, order = "prefetch", 0, Alters.TIMING, "data", 7
    is_setting = False

    def checked(self, value: Any) -> int:
        return whole_number(self.name, value, 0)

    @classmethod
    def values(cls, job: Job) -> Iterable[int]:
        return [2]

    def code(self, device: str) -> Code:
        moved = "" if device == "cpu" else f", {device!r}"
        return Code(f"loader = evalkit.prefetch(loader, {self.value}{moved})")
