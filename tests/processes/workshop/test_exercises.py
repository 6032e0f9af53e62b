import pytest
from unit.workshop.test_exercises import ON_RANKS, check_answers


@pytest.mark.parametrize("name", ON_RANKS)
def test_right_answers_pass_and_wrong_ones_do_not(name):
    check_answers(name)
