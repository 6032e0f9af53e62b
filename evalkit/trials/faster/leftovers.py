"""Whether a loop leaves training more than its scores, such as labels or weights for samples.

What is trained on has to outlive the loop. So all that the program can reach is read during a
plain pass, and again when training goes on.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from evalkit.base.system.frames import variables_of
from evalkit.batches.fingerprints import fingerprint
from evalkit.changes.places import Entries, Place
from evalkit.changes.reach import names_in, reachable
from evalkit.trials.faster import names

_SHARE = 0.25  # of a pass's samples. As many new rows in one place are no scores.
_MOST_ARRAYS, _MOST_FIELDS = 20_000, 64


class Leftovers:
    def __init__(self) -> None:
        self._only_scores: dict[Hashable, bool] = {}  # by loop
        self._watched = Counter[Hashable]()  # the samples of each loop since training last ran
        self._before: _Stock | None = None

    @property
    def is_watching(self) -> bool:
        return bool(self._watched)

    def are_only_scores(self, loop: Hashable, samples: int, frames: list[FrameType]) -> bool | None:
        """None until training has gone on after a pass of that loop."""
        if loop not in self._only_scores:
            if not self._watched:
                self._before = _stock_of(frames)
            self._watched[loop] += samples
        return self._only_scores.get(loop)

    def judge(self, frames: list[FrameType], has_new_data: bool) -> None:
        before, self._before = self._before, None
        after = None if has_new_data or before is None else _stock_of(frames)
        left = after.most_new_rows(before) if before and after else math.inf
        self._only_scores |= {loop: left < _SHARE * it for loop, it in self._watched.items()}
        self._watched.clear()


class _Stock:
    """Marks for the items of each container and for each array. It keeps none of them alive."""

    def __init__(self, things: list[Any]) -> None:
        arrays = [it for it in things if issubclass(type(it), torch.Tensor | np.ndarray)]
        if len(arrays) > _MOST_ARRAYS:
            raise OverflowError
        self._arrays = {id(it): (fingerprint(it), (*it.shape, 1)[0]) for it in arrays}
        modules = (it for it in things if issubclass(type(it), torch.nn.Module))
        weights = (it for own in modules for it in (*own.parameters(False), *own.buffers(False)))
        self._weights = {self._arrays[id(it)][0] for it in weights if id(it) in self._arrays}
        self._places = [*([self._mark(it)] for it in arrays), *map(self._marks_in, things)]

    def _mark(self, value: Any) -> tuple[int, Hashable, int]:
        """Its id, its content and its rows. Ids are used again once their objects are gone."""
        content, rows = self._arrays.get(id(value), (type(value) is float and value, 1))
        return id(value), content, rows

    def _marks_in(self, thing: Any) -> list[tuple[int, Hashable, int]]:
        is_a_place = issubclass(type(thing), Place)
        values = thing.before if is_a_place else thing if type(thing) is tuple else ()
        is_small = type(thing) is Entries and len(values) <= 2 * _MOST_FIELDS
        if is_small and all(type(it) is str for it in values[::2]):
            return []  # a batch or an object, whose fields count each by itself
        # Small numbers and the names of classes are shared, so only their order is new.
        labels = tuple(it for it in values if type(it) in (int, bool, str))
        others = (it for it in values if type(it) not in (int, bool, str))
        holder = thing.holder if is_a_place else thing
        return [(id(holder), hash(labels), len(labels)), *map(self._mark, others)]

    def most_new_rows(self, before: "_Stock") -> int:
        """In any one place. A copy of the best weights does not count."""
        known = {it for place in before._places for it in place}
        news = ((it for it in place if it not in known) for place in self._places)
        return max(sum(rows for _, it, rows in new if it not in before._weights) for new in news)


def _stock_of(frames: list[FrameType]) -> _Stock | None:
    seen: dict[int, Any] = {}
    try:
        return _Stock([it.thing for root in _variables(frames) for it in reachable(root, seen)])
    except Exception:
        return None


def _variables(frames: list[FrameType]) -> Iterator[Any]:
    for frame in (it for it in frames if not names.is_plumbing(it)):
        yield from map(frame.f_globals.get, names_in(frame.f_code))
        if frame.f_code.co_name != "<module>":
            yield from variables_of(frame).values()
