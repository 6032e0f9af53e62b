"""The real sampler, beside a simulated stream."""

import time

import pytest
from pytest import approx
from unit.recording.test_gpu_time import SimulatedCuda

from evalkit import profiling, timed
from evalkit.recording.instruments import sampler
from evalkit.recording.torch_instruments import gpu_time


def spin(depth):
    """Python that is hardly ever at the same instruction twice."""
    return [spin(depth - 1) for _ in range(depth)]


@pytest.fixture
def cuda(clock, monkeypatch):
    cuda = SimulatedCuda(clock)
    monkeypatch.setattr(gpu_time, "cuda", cuda)
    return cuda


def test_python_that_overlaps_a_kernel_is_not_waiting(clock, cuda, monkeypatch):
    """The real sampler has to catch this thread running Python."""
    ticks, tick = [], sampler.Sampler._tick
    monkeypatch.setattr(sampler.Sampler, "_tick", lambda *args: ticks.append(tick(*args)))
    with profiling(auto=False) as profile:
        for _ in range(5):
            timed.predict(cuda.kernel)(0.05)
            with timed.truth:
                clock.pass_(0.01)
                enough = len(ticks) + 12
                while len(ticks) < enough:
                    spin(3)
                clock.pass_(0.05)
    assert (profile.seconds["wait"], profile.seconds["truth"]) == (0, approx(0.3))
    assert "host-sync" not in [finding.kind for finding in profile.findings]


@pytest.fixture
def real_time(monkeypatch):
    """Kernels take real time, for the real sampler. A read blocks as a native call does."""

    class Clock:
        __call__ = staticmethod(time.perf_counter_ns)

    cuda = SimulatedCuda(Clock())
    cuda.read = lambda: time.sleep(max(0, cuda.busy_until - time.perf_counter_ns()) / 1e9)
    monkeypatch.setattr(gpu_time, "cuda", cuda)
    return cuda


def test_python_beside_kernels_that_are_shorter_than_a_sample_is_not_waiting(real_time):
    with profiling(auto=False) as profile:
        for _ in range(150):
            timed.predict(real_time.kernel)(0.004)
            with timed.truth:
                end = time.perf_counter() + 0.006
                while time.perf_counter() < end:
                    spin(3)
    assert profile.seconds["wait"] == 0
