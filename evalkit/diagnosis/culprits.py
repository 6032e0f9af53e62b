"""The line, or the function, that a finding about a phase points to."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from evalkit.base.text import seconds, shortened
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.hotspots import Blame, quoted
from evalkit.timing.record import Frame, Record, Sample, Stack


class Culprit(NamedTuple):
    line: Frame  # the slowest of its function
    line_seconds: float
    function_seconds: float
    inside: str  # the function under that line which takes most of its time, if there is one
    deepest: Frame | None  # the line of a library that does

    @property
    def function(self) -> str:
        return _function(self.line).rpartition("<locals>.")[2]

    def sentence(self, whole: float) -> str:
        """`whole` may leave out some of the phase, such as its warm-up."""
        line = f"{quoted(self.line)} takes {seconds(min(self.line_seconds, whole))}"
        line += f", mostly in {shortened(self.inside, 80)}." if self.inside else "."
        if self.deepest is not None:
            line += f" In the library, that is {quoted(self.deepest)}."
        if self.line_seconds > 0.6 * self.function_seconds or self.function == "<module>":
            return f"Of that, {line}"
        spent = seconds(min(self.function_seconds, whole))
        return f"Of that, {shortened(self.function, 60)}() takes {spent}, and in it {line}"


def _function(frame: Frame) -> str:
    """A comprehension or a lambda counts as part of the function that it is in."""
    name = frame.function
    while name.endswith(">") and ".<locals>." in name:
        name = name.rpartition(".<locals>.")[0]
    return name


class Culprits:
    def __init__(self, record: Record, blame: Blame) -> None:
        self._samples, self._blame, self._frames = record.samples, blame, record.frames

    @cached_property
    def _callers(self) -> dict[tuple[str, str], set[tuple[str, int]]]:
        callers = defaultdict(set)
        for sample in self._samples:
            own = [self._frames[sample.stack[at]] for at in self._blame.editable(sample.stack)]
            for caller, frame in pairwise(own):
                callers[frame.file, frame.function].add((caller.file, caller.line))
        return callers

    def _depth(self, stack: Stack) -> int | None:
        """The user's deepest frame, but not in a helper that several lines call."""
        depth = self._blame.depth(stack)
        for below in self._blame.editable(stack) if depth is not None else ():
            frame = self._frames[stack[below]]
            if depth is not None and below > depth:
                if len(self._callers[frame.file, frame.function]) > 1:
                    break
                depth = below
        return depth

    def of(self, samples: Iterable[Sample]) -> Culprit | None:
        under: defaultdict[tuple[str, str], defaultdict[int, list[Sample]]]
        under, lines = defaultdict(lambda: defaultdict(list)), {}
        spent: Counter[tuple[str, str]] = Counter()
        for sample in samples:
            if (depth := self._depth(sample.stack)) is not None:
                frame = self._frames[sample.stack[depth]]
                key = frame.file, _function(frame)
                lines[key, frame.line] = frame
                under[key][frame.line].append(Sample(sample.stack[depth + 1 :], "", sample.seconds))
                spent[key] += sample.seconds  # type: ignore[assignment]
        if not spent:
            return None
        key, total = spent.most_common(1)[0]
        line, below = max(under[key].items(), key=lambda it: sum(s.seconds for s in it[1]))
        inside = call_tree.hottest(below, self._frames)
        name = call_tree.name_of(inside[0]) if inside else ""
        deepest = call_tree.deepest_line(below, self._frames)
        return Culprit(lines[key, line], sum(it.seconds for it in below), total, name, deepest)
