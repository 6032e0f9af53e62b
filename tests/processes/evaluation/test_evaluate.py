import time

import pytest
from helpers import STRATEGIES

import evalkit
from evalkit.metrics import PerBatch


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_packing_and_copying_are_not_left_unaccounted(strategy):
    class SlowToCopy:
        def __getstate__(self):
            return time.sleep(0.02) or "state"

        def __setstate__(self, state):
            time.sleep(0.01)

    metrics = {"a": PerBatch(callable), "b": PerBatch(callable)}
    with evalkit.profiling(auto=False) as profile:
        with evalkit.AsyncEvaluator(metrics, strategy=strategy) as pool:
            for _ in range(3):
                pool.update(SlowToCopy())
            pool.compute()
    spans = profile.spans()
    packing, copies = (spans[spans.name == name] for name in ("(packing)", "(copies)"))
    assert len(packing) == 3 and packing.seconds.min() >= 0.02 and set(packing.lane) == {"caller"}
    assert len(copies) == 6 and copies.seconds.min() >= 0.01
    assert ("caller" in set(copies.lane)) == (strategy == "serial")
    assert profile.summary().calls["accumulate"] == 3
