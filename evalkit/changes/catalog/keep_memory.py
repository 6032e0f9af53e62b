import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from evalkit.base.system.machine import free_memory
from evalkit.changes.change import Alters, Call, Change

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # the options of `mallopt`
_USUAL_MMAPS = 65536
_LARGEST_THRESHOLD = 32 << 20  # to which glibc raises its own, as a program frees large blocks
_SHARE = 0.25  # of the free memory, that may be kept


class KeepMemory(Change):
    """Have glibc keep the memory that model calls free, so the system need not clear it again."""

    name, alters = "keep_memory", Alters.TIMING
    is_setting = can_be_tuned = is_usual = False

    @staticmethod
    def why_not_here() -> str:
        if platform.libc_ver()[0] != "glibc" or "malloc" in os.environ.get("LD_PRELOAD", ""):
            return "The allocator is not glibc's."
        if any(it.startswith("MALLOC_M") or it == "MALLOC_TRIM_THRESHOLD_" for it in os.environ):
            return "The allocator has settings of yours."
        if "malloc" in os.environ.get("GLIBC_TUNABLES", ""):
            return "The allocator has settings of yours."
        limits = (psutil.Process().rlimit(it)[0] for it in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
        return "The process's address space is limited." if max(limits) >= 0 else ""

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        with contextlib.closing(Heap()) as heap:
            yield lambda model, inputs: heap.run(lambda: call(model, inputs))

    def for_good(self, device: str) -> str:
        return "Start Python with MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=-1 in its environment."


class Heap:
    """It grows only inside `run`. Once it has grown by too much, what is free goes back."""

    def __init__(self) -> None:
        self._process, self.room = psutil.Process(), _SHARE * free_memory()
        self._start = self._process.memory_info().rss
        self.is_full = False
        _libc().mallopt(_TRIM_THRESHOLD, -1)

    def run(self, call: Any) -> Any:
        if self.is_full:
            return call()
        try:
            _libc().mallopt(_MMAP_MAX, 0)
            return call()
        finally:
            _libc().mallopt(_MMAP_MAX, _USUAL_MMAPS)
            if self._process.memory_info().rss - self._start > self.room:
                self.is_full = True
                self.close()

    def close(self) -> None:
        """After any `mallopt`, glibc no longer moves its thresholds. They get its highest."""
        _libc().mallopt(_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
        _libc().mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_THRESHOLD)
        _libc().malloc_trim(0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
