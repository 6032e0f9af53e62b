import pytest
from unit.workshop.test_exercises import SLOW, check_answers


@pytest.mark.parametrize("name", SLOW)
def test_an_exercise_is_judged_by_its_result(name, capsys):
    check_answers(name, capsys)
