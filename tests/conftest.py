import gc
import os
import threading

import matplotlib
import psutil
import pytest
import torch
from helpers import Gate, eventually, workers_alive
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def nothing_leaks():
    """After every test, none of evalkit's threads or workers is left."""
    before = set(threading.enumerate())
    yield

    def left():
        ours = ("worker", "in-order", "exchange", "prefetch", "evalkit", "val ", "train ")
        threads = [t for t in set(threading.enumerate()) - before if t.name.startswith(ours)]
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
