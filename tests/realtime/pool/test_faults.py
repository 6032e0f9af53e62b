import pytest
from helpers import (
    Ordered,
)

from evalkit import AsyncEvaluator, EvalkitWarning


def test_close_reports_a_stuck_thread(gate):
    pool = AsyncEvaluator({"m": Ordered(gate)}, strategy="thread")
    pool.update(1)
    assert gate.reached()
    with pytest.warns(EvalkitWarning, match=r"(?s)stuck.*in update"):
        assert pool.close(timeout=0.1) is False
    gate.open()
