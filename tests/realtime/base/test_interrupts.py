import signal

import pytest
from helpers import Ordered, eventually

import evalkit


@pytest.fixture
def seen():
    """What has happened, with "Ctrl-C" wherever the handler ran."""
    events = []
    before = signal.signal(signal.SIGINT, lambda *_: events.append("Ctrl-C"))
    yield events
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def test_on_batch_is_interrupted_at_once_as_a_pool_closes(seen, gate):
    def on_batch(*_):
        press()
        seen.append("on_batch")

    with evalkit.AsyncEvaluator({"m": Ordered(gate)}, on_batch=on_batch) as pool:
        pool.update(1)
        gate.open()
        assert eventually(pool._pool.backend.is_idle)
    assert seen == ["Ctrl-C", "on_batch"]
