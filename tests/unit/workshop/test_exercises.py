"""What an exercise's check says about a wrong answer."""

import pytest
import torch

import evalkit
from evalkit import workshop


def ones_into(zeros):
    return lambda _, t: zeros(t).index_add_(0, t.flatten(), torch.ones_like(t.flatten()))


def test_a_wrong_answer_is_shown_beside_the_expected_one(capsys):
    with pytest.raises(AssertionError):
        workshop.check("6a", 10)
    assert "yours     10\n  expected  16" in capsys.readouterr().out


@pytest.mark.parametrize("show", [print, str, "{}".format, float, bool, torch.Tensor.tolist])
def test_showing_or_reading_a_value_is_a_sync(show):
    assert workshop.syncs(lambda _, target: show(target.sum()))


def test_a_tensor_left_on_the_cpu_is_named_and_not_taken_for_a_sync():
    with pytest.raises(evalkit.InputError, match=r"index_add_\(\) gets a tensor on the CPU"):
        workshop.syncs(ones_into(lambda _: torch.zeros(3).long()))
