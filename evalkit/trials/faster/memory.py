"""Keeps freed memory while a model validates on the CPU, if page faults are seen to be dear."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import psutil
import torch

from evalkit.base import clock
from evalkit.changes.catalog.keep_memory import Heap, KeepMemory
from evalkit.trials.faster.ledger import Ledger

_LONG = 1.0  # seconds. A first call that takes longer is mostly warm.
_DEAR = 0.04  # of the calls' time
_ENOUGH = 0.05  # seconds of calls, to judge by


class Memory:
    """It changes no output, so it needs no check. Its gain is the system's time that has gone."""

    def __init__(self, ledger: Ledger) -> None:
        self._entry = ledger.entry(object(), "the process", KeepMemory)
        self._heap: Heap | None = None
        self._calls, self._seconds, self._of_the_system = 0, 0.0, 0.0
        self._share = 0.0  # of the plain calls' time, that the system took
        self._is_off = bool(why := KeepMemory.why_not_here())
        self._entry.refuse(why)
        _all.add(self)

    def run(self, call: Callable[[], Any]) -> Any:
        if self._is_off:
            return call()
        if self._share and self._heap is None:
            self._heap = Heap()
        heap, began, before = self._heap, clock.now(), _system_seconds()
        output = heap.run(call) if heap else call()
        took, system = clock.now() - began, _system_seconds() - before
        if heap is None:
            self._judge(took, system)
        else:
            self._entry.calls += 1
            self._entry.seconds += (took - min(system, took)) / (1 - self._share) - took
            if heap.is_full:
                self._turn_off("It had kept a quarter of the free memory.")
        return output

    def _judge(self, took: float, system: float) -> None:
        self._calls += 1
        if self._calls > 1 or took > _LONG:
            self._seconds, self._of_the_system = self._seconds + took, self._of_the_system + system
        if self._seconds > _ENOUGH and self._of_the_system > _DEAR * self._seconds:
            self._share = min(self._of_the_system / self._seconds, 0.8)
            self._heap = Heap()
            if _peak() - psutil.Process().memory_info().rss > self._heap.room:
                self._turn_off("A call may need more than a quarter of the free memory.")
            else:
                self._entry.keep(KeepMemory(True), "cpu")

    def _turn_off(self, why: str) -> None:
        self._is_off = True
        self._entry.refuse(why)
        self.release()

    def release(self) -> None:
        if (heap := self._heap) is not None:
            self._heap = None
            heap.close()


def _usage() -> Any:
    import resource  # Windows has none, and no glibc

    return resource.getrusage(resource.RUSAGE_SELF)


def _system_seconds() -> float:
    """For each thread, as they take their page faults side by side."""
    return _usage().ru_stime / torch.get_num_threads()


def _peak() -> int:
    return _usage().ru_maxrss * 1024


def _release_all() -> None:
    """After a fork, each kept page that is written to would be held twice."""
    for memory in _all:
        memory.release()


_all: "weakref.WeakSet[Memory]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_all)
