"""What is measured around the calling thread's longer spans: CPU time, and GPU time."""

import sys
from collections import Counter
from time import process_time_ns
from types import SimpleNamespace
from typing import Any

from evalkit.timing.device import DeviceTimer
from evalkit.timing.labels import LABELS


class CallerProbe:
    """Also mirrors spans into torch.profiler while that is running."""

    def __init__(self) -> None:
        self.cpu_ns: Counter[int] = Counter()
        self.wall_ns: Counter[int] = Counter()
        self.device: DeviceTimer | None = None
        self._cuda: Any = None
        self.profiler: Any = SimpleNamespace(_is_profiler_enabled=False)

    def attach(self) -> None:
        """Call once torch has been imported."""
        torch = sys.modules["torch"]
        self._cuda, self.profiler = torch.cuda, torch.autograd.profiler

    @property
    def always(self) -> bool:
        return self.device is not None  # launching kernels is brief, however long they run

    def begin(self, code: int) -> tuple[Any, ...]:
        region = None
        if self.profiler._is_profiler_enabled:
            label = LABELS[code]
            region = self.profiler.record_function(f"{label.phase} {label.name}".strip())
            region.__enter__()
        if self.device is None and self._cuda is not None and self._cuda.is_initialized():
            self.device = DeviceTimer(self._cuda)
        mark = self.device.begin(code) if self.device else None
        return code, region, mark, process_time_ns()

    def end(self, token: tuple[Any, ...], nanoseconds: int) -> None:
        code, region, mark, cpu = token
        self.cpu_ns[code] += process_time_ns() - cpu
        self.wall_ns[code] += nanoseconds
        if mark is not None and self.device is not None:
            self.device.end(mark)
        if region is not None:
            region.__exit__(None, None, None)
