import gc
import os
import threading
import time

import matplotlib
import psutil
import pytest
import torch
from helpers import Gate, eventually, workers_alive
from hypothesis import HealthCheck, settings

from evalkit.recording import session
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


def is_a_librarys(thread):
    """Some keep a thread of their own for as long as the process lives."""
    return type(thread).__module__.startswith(("tqdm.", "IPython."))


@pytest.fixture(autouse=True)
def nothing_leaks():
    """After every test, no new thread or worker is left."""
    before = set(threading.enumerate())
    yield

    def left():
        threads = [it for it in set(threading.enumerate()) - before if not is_a_librarys(it)]
        return threads + workers_alive()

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


class Clock:
    def __init__(self):
        self.now = time.perf_counter_ns()

    def __call__(self):
        return self.now

    def pass_(self, seconds):
        self.now += round(seconds * 1e9)


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when the test says so."""
    clock = Clock()
    for module in (track, recorder, session):
        monkeypatch.setattr(module, "perf_counter_ns", clock)
    return clock
