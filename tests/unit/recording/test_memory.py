"""The rate at which memory grows, from a few readings."""

import itertools

import numpy as np
from pytest import approx

from evalkit.recording.instruments.memory import steady_rate


def test_a_short_run_gets_its_rate_wherever_in_a_batch_the_readings_fall():
    batches = np.array([2, 5, 8, 11])
    for is_after_the_growth in itertools.product([0, 1], repeat=4):
        floors = 500 + 40 * (batches + is_after_the_growth)
        assert steady_rate(floors, batches) == approx(40, rel=0.12)


def test_growth_that_stops_has_no_rate():
    assert steady_rate([500, 900, 1300, 1300], [2, 12, 22, 32]) == 0
    assert steady_rate([500, 900, 901, 902], [2, 12, 22, 32]) < 0.2
