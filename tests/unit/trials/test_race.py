import random

import pytest

from evalkit.trials.race import MOST_ROUNDS, Gain, race


def raced(gain, spread, draw):
    return race(lambda: gain * draw.lognormvariate(0, spread), lambda: 1.0, seconds=60)


def test_noise_is_seldom_taken_for_a_gain_and_a_gain_is_seldom_missed():
    draw = random.Random(0)
    assert sum(raced(1.0, 0.08, draw).is_clear for _ in range(500)) < 25
    assert sum(raced(1.25, 0.08, draw).is_clear for _ in range(200)) > 195


def test_the_interval_holds_the_true_gain():
    draw = random.Random(0)
    gains = (
        Gain.of([2 * draw.lognormvariate(0, 0.07) for _ in range(5)], [1] * 5) for _ in range(400)
    )
    assert 350 < sum(it.low < 2 < it.high for it in gains) < 395


@pytest.mark.parametrize(
    ("gain", "seconds", "rounds"), [(2, 99, 1), (0.5, 99, 1), (1.03, 99, MOST_ROUNDS), (1.06, 7, 3)]
)
def test_it_ends_once_the_answer_is_known_or_the_time_is_up(gain, seconds, rounds, clock):
    def way(name, takes):
        return lambda: order.append(name) or clock.pass_(takes) or takes

    order = []
    assert race(way("a", gain), way("b", 1), seconds).ratio == pytest.approx(gain)
    assert "".join(order) == ("baab" * 4)[: 2 * rounds]


def test_a_gain_shows_in_the_seconds_that_a_gpu_takes_for_one_element():
    gain = Gain.of([7e-10] * 3, [1e-10] * 3)
    assert gain.ratio == pytest.approx(7) and gain.is_clear
