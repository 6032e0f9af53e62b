"""Whether one way is faster than another. They run in turns, so that drift falls on both."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from evalkit.base import clock

T = TypeVar("T")

LEAST_GAIN = 1.05  # a smaller one is not worth a change
MOST_ROUNDS = 8
_NONE = 1e-18  # seconds. A time may be for one element, which a GPU does in under a nanosecond.
# A few runs may agree by chance, so two more are assumed, with a busy machine's spread.
_ASSUMED_RUNS, _ASSUMED_SPREAD = 2, 0.07
# At 95%, by degrees of freedom. Importing SciPy for it would cost a short run more than its trials.
_STUDENTS_T = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812)


class Gain(NamedTuple):
    """How many times as fast. Each bound holds with 95% confidence."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, plain: Sequence[float], changed: Sequence[float]) -> "Gain":
        """From the seconds that each took in the same rounds."""
        logs = [
            math.log(max(a, _NONE) / max(b, _NONE)) for a, b in zip(plain, changed, strict=True)
        ]
        mean, freedom = statistics.mean(logs), _ASSUMED_RUNS + len(logs) - 1
        squares = _ASSUMED_RUNS * _ASSUMED_SPREAD**2 + sum((it - mean) ** 2 for it in logs)
        margin = _STUDENTS_T[min(freedom, len(_STUDENTS_T)) - 1] * math.sqrt(
            squares / freedom / len(logs)
        )
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))

    @property
    def is_clear(self) -> bool:
        """Whether it is worth a change, and stands out from the noise."""
        return self.ratio >= LEAST_GAIN and self.low > 1.03

    def is_hopeless(self, rounds: int) -> bool:
        return self.high < LEAST_GAIN or (self.ratio < 1 and rounds > 1)


def in_turns(*ways: Callable[[], T]) -> Iterator[list[T]]:
    """What each gives, round after round. Every other round goes backwards."""
    for step in itertools.cycle((1, -1)):
        yield [way() for way in ways[::step]][::step]


def race(
    plain: Callable[[], float], changed: Callable[[], float], seconds: float, rounds_to_win: int = 1
) -> Gain:
    """Each way runs once in a round, and gives its time. It ends once the answer is known, or
    before a second or later round that would not end within `seconds`."""
    began, rounds = clock.now(), list[list[float]]()
    for times in in_turns(changed, plain):
        rounds.append(times)
        gain = Gain.of([it for _, it in rounds], [it for it, _ in rounds])
        is_late = (clock.now() - began) * (1 + 1 / len(rounds)) > seconds
        is_won = gain.is_clear and len(rounds) >= rounds_to_win
        if is_won or gain.is_hopeless(len(rounds)) or is_late or len(rounds) == MOST_ROUNDS:
            break
    return gain
