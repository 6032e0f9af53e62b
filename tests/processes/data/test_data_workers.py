import os
import random

import numpy as np
import pytest
import torch
from helpers import workers_alive

from evalkit import BackgroundError, DataWorkers, EvalkitWarning


def up_to(count, make=lambda number: number):
    return lambda number: make(number) if number < count else None


def test_stop_says_that_a_thread_is_stuck_and_kills_a_process(gate):
    source = DataWorkers(lambda _: gate.wait(), workers=1).start()
    assert gate.reached()
    with pytest.warns(EvalkitWarning, match="stuck"):
        assert source.stop(timeout=0.05) is False
    os.remove(f"{gate.path}.reached")
    source = DataWorkers(lambda _: gate.wait(), workers=1, strategy="process", timeout=0.1).start()
    assert gate.reached()
    with pytest.raises(TimeoutError, match="in wait"):
        list(source)
    assert source.stop() and workers_alive() == []
    gate.open()


def test_a_dead_process_is_reported():
    with pytest.raises(BackgroundError, match=r"Data worker val 1 died.*code 0"):
        list(DataWorkers(lambda n: os._exit(0) if n == 1 else n, strategy="process"))


def test_processes_have_distinct_seeds_that_follow_torchs():
    def draws():
        torch.manual_seed(0)
        fetch = up_to(3, lambda _: (random.random(), np.random.rand(), torch.rand(()).item()))
        return list(DataWorkers(fetch, workers=3, strategy="process"))

    first = draws()
    assert len({value for chunk in first for value in chunk}) == 9 and draws() == first
