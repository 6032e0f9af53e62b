import ctypes
import gc
import os
import signal
import threading
import time
from unittest import mock

import matplotlib
import psutil
import pytest
import torch
from helpers import Gate, eventually, threads_since, workers_alive
from hypothesis import HealthCheck, settings

from evalkit.metrics.kernels import choice
from evalkit.pool.strategies import choosing
from evalkit.recording import session, training
from evalkit.recording.calls import decoding
from evalkit.recording.instruments import file_reads, memory, sampler
from evalkit.recording.torch_instruments import gpu_time, loader_fetches, model_calls
from evalkit.timing import recorder, track
from evalkit.workers.threads import one_torch_thread

matplotlib.use("agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make much that lasts and little garbage, and searching it would take seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def demanding_process(tmp_path_factory):
    """A caller that has used OpenMP, which is what makes a plain fork hang."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(2)
    (torch.ones(2**18) * 2).sum()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A full collection of all that the suite imports takes 0.3 s, in whichever test is running."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def one_thread():
    """For models that sleep. On a busy machine, each torch call would wait for a second core."""
    with one_torch_thread():
        yield


@pytest.fixture(autouse=True)
def nothing_leaks():
    """After every test, no new thread or worker is left."""
    before = set(threading.enumerate())
    yield

    def left():
        return threads_since(before) + workers_alive()

    if left():
        gc.collect()
        assert eventually(lambda: not left()), left()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def descriptors():
    return psutil.Process().num_fds


@pytest.fixture(params=["numpy path", "numba path", "device path"])
def path(request, monkeypatch):
    """Runs a test three times. The last time, CPU tensors take the code that a GPU would."""
    if request.param == "device path":
        monkeypatch.setattr(choice, "uses_numpy", lambda tensor: False)
    elif request.param == "numba path":
        assert choice.compiled_for(choice.WORTH_COMPILING) is not None
        monkeypatch.setattr(choice, "WORTH_COMPILING", 1)
    else:
        monkeypatch.setattr(choice, "compiled_for", lambda size: None)
    return request.param


class Clock:
    """Call it for nanoseconds. Each such reading moves it on by `step_ns`."""

    def __init__(self):
        # `tune` puts back all Python state that a model can reach, but not native memory.
        self._ns = ctypes.c_int64(time.perf_counter_ns())
        self.step_ns = 0

    def __call__(self):
        self._ns.value += self.step_ns
        return self._ns.value

    def seconds(self):
        return self._ns.value / 1e9

    def pass_(self, seconds):
        self._ns.value += round(seconds * 1e9)


# Hot paths import `perf_counter_ns` by name. The prefetcher's is left real, as it times real waits.
HOT_PATHS = [
    *(track, recorder, session, training, file_reads, memory, sampler),
    *(gpu_time, loader_fetches, model_calls, decoding),
]


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when the test says so."""
    clock = Clock()
    monkeypatch.setattr("evalkit.base.clock.now", clock.seconds)
    for module in HOT_PATHS:
        monkeypatch.setattr(module, "perf_counter_ns", clock)
    return clock


@pytest.fixture
def seen():
    """What has happened, with "Ctrl-C" wherever the handler ran."""
    events = []
    before = signal.signal(signal.SIGINT, lambda *_: events.append("Ctrl-C"))
    yield events
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def choose(monkeypatch):
    def choose(*names):
        ranking = [(name, "the test says so") for name in (*names, "serial")]
        monkeypatch.setattr(choosing, "ranked", lambda *_: ranking)

    return choose


@pytest.fixture(autouse=True)
def the_allocator_stays_as_it_is(monkeypatch):
    """glibc's thresholds cannot be put back, and other tests measure this process's memory."""
    idle = mock.Mock(spec=["mallopt", "malloc_trim"])
    monkeypatch.setattr("evalkit.changes.catalog.keep_memory._libc", lambda: idle)
