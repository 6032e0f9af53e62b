import time

import pytest

from evalkit.recording import session
from evalkit.timing import recorder, track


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
