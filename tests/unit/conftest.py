"""No test in this folder may sleep or start a process, and the sampler takes no sample unasked.

Tests force orderings with events, run torch on one thread, and have these fixtures:

    clock: Time that passes only by `clock.pass_(seconds)`.
    sampled_clock: The same, and `work.takes(seconds)` passes time and takes stack samples.
    cards: Two simulated GPUs on `sampled_clock`. `tensor.cuda()` works.
    gate: An event that holds a worker back until the test opens it.
    strategy, background: "serial" and "thread", or only "thread". tests/processes adds "process".
    path: The NumPy and the torch kernels. tests/heavy adds numba's.
"""

import gc
import math
import multiprocessing.process
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import matplotlib.font_manager  # noqa: F401  (its first import may run `fc-list`)
import pytest
import work
from card.hardware import Machine, sampled_sleep
from card.plugging import plugged_in
from helpers import threads_since

from evalkit.base.system import gil, origin
from evalkit.base.system.frames import at_one_moment
from evalkit.changes.catalog import precision
from evalkit.recording import drafting
from evalkit.recording.instruments import cpu_time, sampler
from evalkit.workers import starting
from evalkit.workers.threads import one_torch_thread

SLEEPS = [(time, "sleep"), (work, "takes")]
PROCESS_STARTS = [
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    (starting, "start"),
    *((os, name) for name in ("fork", "posix_spawn", "system") if hasattr(os, name)),
]


@pytest.fixture(scope="module", autouse=True)
def offences():
    """What was refused. The code under test may catch an error, so each is also noted."""

    def refusal(message):
        def refuse(*_, **__):
            found.append(message)
            pytest.fail(message)

        return refuse

    found = []
    with pytest.MonkeyPatch.context() as patch:
        for target in SLEEPS:
            advice = "Use `clock`, `sampled_clock` or an event, or move it to tests/realtime."
            patch.setattr(*target, refusal(f"A unit test may not sleep. {advice}"))
        for target in PROCESS_STARTS:
            advice = "Move it to tests/processes."
            patch.setattr(*target, refusal(f"A unit test may not start a process. {advice}"))
        # Every profile would otherwise run git, and nap on the sampler's thread.
        patch.setattr(origin, "commit", lambda folder: "")
        patch.setattr(sampler.Sampler, "_sample_until_stopped", lambda self: None)
        patch.setattr(gil, "is_held_by", lambda *_: False)
        yield found


@pytest.fixture(scope="module", autouse=True)
def no_idle_threads():
    """Between small operations, torch's second thread would spin on another core."""
    with one_torch_thread():
        yield


@pytest.fixture(autouse=True)
def nothing_was_refused(offences):
    yield
    found, offences[:] = offences[:], []
    assert not found, found[0]


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Only a thread can be left here, and waiting for one needs no polling."""
    before = set(threading.enumerate())
    yield
    if threads_since(before):
        gc.collect()
        for thread in threads_since(before):
            thread.join(20)
        assert not threads_since(before)


@pytest.fixture(params=["serial", "thread"])
def strategy(request):
    """tests/processes/test_process_strategy.py runs the test once more, with "process"."""
    return request.param


@pytest.fixture(params=["thread"])
def background(request):
    """Like `strategy`, for a test that needs workers."""
    return request.param


class ThreadGate:
    """A `Gate` for threads. Copies of a metric share it, as they share an event."""

    def __init__(self):
        self._open, self._reached = threading.Event(), threading.Event()

    def open(self):
        self._open.set()

    def wait(self):
        self._reached.set()
        assert self._open.wait(120)

    def reached(self):
        return self._reached.wait(60)


@pytest.fixture
def gate():
    gate = ThreadGate()
    yield gate
    gate.open()


@pytest.fixture
def sampled_clock(clock, monkeypatch):
    """The fake clock, with stack samples. To the profiler, `work.takes` looks like a sleep.

    It samples its caller at the sampler's interval, the last time just before it returns. So each
    line gets its own time, to a few microseconds.
    """

    def takes(seconds):
        steps = math.ceil(seconds * 1e9 / sampler.INTERVAL_NS)
        for _ in range(steps):
            clock.pass_(seconds / steps - 1e-6)
            for it in samplers:
                if it._target == threading.get_ident() and not it._stop.is_set():
                    it._tick(clock(), [])
            clock.pass_(1e-6)

    def from_the_caller_outwards(*arguments):
        places, results = at_one_moment(*arguments)
        frames = [frame for frame, _ in places]
        return places[frames.index(sys._getframe(2)) + 1 :], results

    def start(self, start=sampler.Sampler.start):
        start(self)
        samplers.append(self)

    samplers, no_cpu_time = [], SimpleNamespace(process_time_ns=lambda: 0)
    clock.step_ns = 10  # the profiler orders events by their times, so no two may have the same
    monkeypatch.setattr(work, "takes", takes)
    for module in (drafting, precision):  # so that the advice is the same on every processor
        monkeypatch.setattr(module, "cpu_features", tuple)
    monkeypatch.setattr(sampler.Sampler, "start", start)
    monkeypatch.setattr(sampler, "at_one_moment", from_the_caller_outwards)
    monkeypatch.setattr(sampler, "time", no_cpu_time)
    monkeypatch.setattr(cpu_time, "process_time_ns", no_cpu_time.process_time_ns)
    return clock


@pytest.fixture
def cards(sampled_clock):
    """Two simulated cards on that clock. Each launch takes the host 20 us."""
    machine = Machine(now=sampled_clock, sleep=sampled_sleep(sampled_clock, work.takes))
    machine.launch_seconds = 2e-5
    with plugged_in(machine):
        yield machine
