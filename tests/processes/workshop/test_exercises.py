import pytest
from unit.workshop.test_exercises import SLOW, check_answers


@pytest.mark.parametrize("name", SLOW)
def test_right_answers_pass_and_wrong_ones_do_not(name):
    check_answers(name)
