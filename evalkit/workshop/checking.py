"""What a learner calls: `check`, `hint` and `solution`."""

import warnings
from typing import Any

from evalkit.base.checks import one_of
from evalkit.base.errors import EvalkitWarning
from evalkit.base.random_state import RandomState
from evalkit.trials.agreement import worst_difference
from evalkit.workshop.exercises import EXERCISES, Exercise
from evalkit.workshop.trying import NotDone, filled


def check(name: str, answer: Any) -> None:
    """Try an answer, and judge what it does. Raises AssertionError unless that is right."""
    exercise, random_state = _exercise(name), RandomState.current()
    try:
        with warnings.catch_warnings(action="ignore", category=EvalkitWarning):
            yours = exercise.observe(filled(answer))
    except NotDone:
        raise _stop(
            f"Exercise {name} is not done yet. Replace each `...` with your code."
        ) from None
    except Exception as error:
        outcome = f"raised {type(error).__name__}: {error}".partition("\n")[0]
    else:
        if worst_difference(exercise.expected, yours, {}).allowed:
            print(f"Exercise {name} is right.")
            return
        outcome = f"gave {yours}"
    finally:
        random_state.restore()
    raise _stop(
        f"Exercise {name} is not right yet. {exercise.tried_on}, yours {outcome}\n"
        f"Hint: {exercise.hint}\n"
        f"To see a solution, run workshop.solution({name!r})."
    )


def hint(name: str) -> None:
    """Print a hint for an exercise."""
    print(_exercise(name).hint)


def solution(name: str) -> None:
    """Print one way to solve an exercise: the lines that replace its `...`."""
    print(_exercise(name).solution)


def _exercise(name: str) -> Exercise:
    return EXERCISES[one_of("The exercise", name, EXERCISES)]


def _stop(message: str) -> AssertionError:
    error = AssertionError(message)
    # IPython shows this in place of a traceback, which would only be of the checker.
    error._render_traceback_ = lambda: [message]  # type: ignore[attr-defined]
    return error
