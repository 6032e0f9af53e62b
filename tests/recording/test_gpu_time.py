"""The device timer's logic, against a simulated stream. tests/test_gpu.py runs it on a real one."""

import pytest
from pytest import approx

from evalkit import profiling, timed
from evalkit.recording.instruments import sampler
from evalkit.recording.torch_instruments import gpu_time


def spin(depth):
    """Python that is hardly ever at the same instruction twice."""
    return [spin(depth - 1) for _ in range(depth)]


class SimulatedCuda:
    def __init__(self, clock):
        self.clock, self.busy_until, self.syncs = clock, 0, 0
        cuda = self

        class Event:
            def __init__(self, enable_timing):
                self.at = None

            def record(self, stream):
                self.at = max(clock(), cuda.busy_until)

            def query(self):
                return self.at <= clock()

            def synchronize(self):
                cuda.synchronize()

            def elapsed_time(self, other):
                assert self.query() and other.query()
                return (other.at - self.at) / 1e6

        self.Event = Event

    def kernel(self, seconds):
        self.busy_until = max(self.clock(), self.busy_until) + round(seconds * 1e9)

    def read(self):
        self.clock.now = max(self.clock(), self.busy_until)

    def synchronize(self, index=0):
        self.syncs += 1
        self.read()

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return False

    def current_device(self):
        return 0

    def current_stream(self, index):
        return None


@pytest.fixture
def cuda(clock, monkeypatch):
    cuda = SimulatedCuda(clock)
    monkeypatch.setattr(gpu_time, "perf_counter_ns", clock)
    monkeypatch.setattr(gpu_time, "cuda", cuda)
    monkeypatch.setattr(sampler, "perf_counter_ns", clock)
    return cuda


def test_kernel_time_goes_to_predict_and_the_read_shows_as_waiting(clock, cuda, monkeypatch):
    monkeypatch.setattr(sampler, "INTERVAL_NS", 10**12)  # a simulated read runs Python
    with profiling(auto=False) as profile:
        for _ in range(200):
            with timed.predict:
                cuda.kernel(0.05)
                clock.pass_(0.001)
            with timed.accumulate:
                cuda.read()
                clock.pass_(0.02)
        assert cuda.syncs == 0
    on_device = profile.spans().query("lane == 'cuda:0'").groupby("phase").seconds.sum()
    assert on_device.to_dict() == approx({"predict": 10})
    assert [profile.seconds[p] for p in ("predict", "wait", "accumulate")] == approx([0.2, 9.8, 4])
    assert sum(profile.seconds.values()) == approx(profile.wall)
    assert "host-sync" in [finding.kind for finding in profile.findings]


@pytest.mark.slow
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
