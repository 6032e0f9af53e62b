"""What a background thread needs: the caller's modes, a share of the cores, and a way out."""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import threadpoolctl
import torch

from evalkit.base.errors import EvalkitWarning
from evalkit.base.system.frames import no_collection
from evalkit.base.system.machine import usable_cores

GRACE = 2.0  # seconds that a thread gets to finish the call it is in


_AS_THEY_ARE = contextlib.nullcontext()


def cpu_autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def are_for_scoring(autocast: torch.dtype | None) -> bool:
    """Whether this thread is in `Modes(cpu_autocast=autocast)`. Quicker than comparing those."""
    in_another = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
    return not in_another and cpu_autocast() == autocast


class Modes(NamedTuple):
    """The switches that torch keeps for each thread."""

    grad: bool = False
    inference: bool = False
    cpu_autocast: torch.dtype | None = None

    @classmethod
    def current(cls) -> "Modes":
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cpu_autocast())

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return _AS_THEY_ARE if self == self.current() else self._switched()

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        autocast = torch.autocast("cpu", self.cpu_autocast, enabled=self.cpu_autocast is not None)
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), autocast:
            yield


class Signal:
    """Wakes one waiting thread. Ctrl-C cannot leave it locked, as it can a `threading.Event`."""

    def __init__(self) -> None:
        self._sent: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def send(self) -> None:
        if self._sent.empty():
            self._sent.put(True)

    def wait(self, timeout: float) -> bool:
        """Whether it has been sent since the last wait."""
        try:
            return self._sent.get(timeout=timeout)
        except queue.Empty:
            return False


def threads_each(workers: int) -> int:
    return max(1, min(usable_cores() // workers, torch.get_num_threads()))


@functools.cache
def _openmp() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def cap_this_thread(threads: int) -> None:
    """OpenMP's limit is per thread. `torch.set_num_threads` would change other threads' too."""
    torch.get_num_threads()  # torch sets its own limit on a thread's first use; get that over with
    _openmp().limit(limits=threads)


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def lower_priority() -> None:
    """Lower this thread's priority, and keep it from pushing the caller off its core as it wakes.

    The caller would wait out a time slice for each batch, and its whole OpenMP team with it.
    """
    if sys.platform == "linux":  # elsewhere, priority belongs to the whole process
        with contextlib.suppress(OSError):
            os.nice(5)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def stack_of(thread: threading.Thread) -> str:
    with no_collection():
        frame = sys._current_frames().get(thread.ident or 0)
        return "".join(traceback.format_stack(frame, limit=12)) if frame else ""


def end_at_exit(thread: threading.Thread) -> None:
    """A daemon thread that comes back from torch while Python shuts down aborts the process."""
    weakref.finalize(thread, _end, weakref.ref(thread))


def _end(reference: weakref.ref[threading.Thread]) -> None:
    """After an interrupted `join`, `is_alive` and `join` take a running thread for ended."""
    thread, deadline = reference(), time.monotonic() + GRACE
    if thread is not None and thread.ident is not None and thread in threading.enumerate():
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
        while thread in threading.enumerate() and time.monotonic() < deadline:
            time.sleep(0.005)


def join_all(threads: Iterable[threading.Thread], timeout: float | None) -> bool:
    """Wait for `threads`. One that is stuck cannot be killed, so it is reported and left."""
    deadline = None if timeout is None else time.monotonic() + timeout
    others = [it for it in threads if it is not threading.current_thread() and it.ident is not None]
    for thread in others:  # first, as a second Ctrl-C ends the wait
        end_at_exit(thread)
    ended = True
    for thread in others:
        thread.join(None if deadline is None else max(deadline - time.monotonic(), 0.05))
        if thread.is_alive():
            ended = False
            warnings.warn(
                f"The thread {thread.name!r} is stuck and cannot be killed. It is left as a "
                f"daemon, and ends when this call returns:\n{stack_of(thread)}",
                EvalkitWarning,
                stacklevel=2,
            )
    return ended
