"""The decisions alone, on made-up errors, where the bounds have the least room."""

import numpy as np
import pytest

from evalkit.evaluation.choosing.standings import Form, Standings
from evalkit.evaluation.parts.gaps import Gap, LeftOutScores

ENDS = [40, 60, 90, 135, 200, 300, 450, 700, 1000]


def left_out(values):
    return LeftOutScores(
        values.mean(), (values.sum() - values) / (len(values) - 1), np.ones(len(values))
    )


def winner(values, within):
    forms = {at: Form() for at in range(len(values))}
    standings = Standings(forms, [it / 1000 for it in ENDS], within)
    for at, is_whole in standings.turns():
        if is_whole:
            forms[at].whole = values[at].mean()
        else:
            forms[at].rounds.append(left_out(values[at, : ENDS[len(forms[at].rounds)]]))
    return standings.leader


@pytest.mark.parametrize("right", [0.5, 0.97])
def test_the_best_is_rarely_lost_among_many_that_are_just_out_of_reach(right):
    chance = np.random.default_rng(0)
    values = (np.arange(1000) < 1000 * right - 11 * (np.arange(12) > 0)[:, None]).astype(float)
    assert sum(winner(chance.permuted(values, axis=1), 0.01) != 0 for _ in range(100)) <= 5


def test_small_steps_do_not_add_up_to_more_than_within():
    """Each is surely within reach of the next, and the first is not within reach of the last."""
    shared = np.random.default_rng(0).random(1000)
    late = np.arange(1000) / 1000
    values = np.array([shared + 0.004 * at * (late - 0.3) * 5 for at in range(8)])
    means = values.mean(1)
    assert (
        means.max() - means[winner(np.random.default_rng(1).permutation(values, axis=1), 0.005)]
        <= 0.005
    )


def test_few_differing_samples_give_a_wide_margin_and_none_give_the_rule_of_three():
    ours = (np.arange(1000) % 5 > 0).astype(float)
    same = Gap.between(left_out(ours), left_out(ours))
    assert same.value == 0 and same.margin(0.05) == pytest.approx(0.8 * 3 / 1000, rel=0.01)
    for broken, is_shown in ((2, False), (12, True)):
        theirs = ours.copy()
        theirs[1 : 5 * broken : 5] = 0
        gap = Gap.between(left_out(ours), left_out(theirs))
        assert (gap.value > gap.margin(0.01)) == is_shown
    perfect = left_out(np.ones(50))
    assert Gap.between(perfect, perfect).margin(0.05) == np.inf
