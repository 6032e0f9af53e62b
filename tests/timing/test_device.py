"""The device timer's logic, against a simulated stream. tests/test_gpu.py runs it on a real one."""

import pytest
from pytest import approx

from evalkit import profiling, timed
from evalkit.timing import device, probe
from evalkit.timing.recorder import Active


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
    monkeypatch.setattr(device, "perf_counter_ns", clock)
    monkeypatch.setattr(probe.CallerProbe, "attach", lambda self: setattr(self, "_cuda", cuda))
    monkeypatch.setattr("evalkit.timing.sampler.INTERVAL_NS", 10**12)
    return cuda


def test_kernel_time_goes_to_predict_and_the_read_shows_as_waiting(clock, cuda):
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


def test_python_that_overlaps_a_kernel_is_not_waiting(clock, cuda):
    with profiling(auto=False) as profile:
        for _ in range(5):
            timed.predict(cuda.kernel)(0.05)
            with timed.truth:
                clock.pass_(0.01)
                Active.recorders[0].caller._probe.device.saw_python(clock())
                clock.pass_(0.05)
    assert (profile.seconds["wait"], profile.seconds["truth"]) == (0, approx(0.3))
    assert "host-sync" not in [finding.kind for finding in profile.findings]
