"""The data in a random order, cut into rounds. Each adds half as much as all before it."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from evalkit.base.random_state import fixed_seed
from evalkit.changes.settings import Settings
from evalkit.data.plans import chunks, shuffled_places
from evalkit.data.rebuilding import loading, with_loader
from evalkit.evaluation.parts.drawing import Draw, Population, batches_of, plan_of
from evalkit.evaluation.parts.tally import checked_names

BLOCKS = 20
_GROWTH = 1.5
_FIRST_SHARE, _FIRST_ITEMS, _FIRST_UNITS = 1 / 64, 40, 10


class Round(NamedTuple):
    draw: Draw
    blocks: list[int]  # the one that each of its batches counts in


class Stages:
    """A unit is what is drawn as one: a group, a sample, or a batch that the source made itself."""

    def __init__(
        self,
        whole: Population,
        rebuilt: Any,
        settings: Settings,
        seed: int,
        groups: Callable[[Any], Any] | None,
    ) -> None:
        self.whole, self._rebuilt, self._settings = whole, rebuilt, settings
        self._plan: list[Any] = []  # of the one loader, whose workers last from round to round
        self._loader = with_loader(rebuilt, self._lasting, on_ranks=True)
        units = [[at] for at in range(len(whole.items))] if groups is None else self._groups(groups)
        order = shuffled_places([whole.items[it[0]] for it in units], seed)
        self._units = [units[at] for at in order]
        self._ends = self._cuts()
        self._rounds: dict[tuple[int, bool], tuple[list[Any], list[int]]] = {}
        self._next_block = 0

    def _lasting(self, loader: Any) -> Any:
        lasts = getattr(loader, "num_workers", 0) > 0
        return loading(loader, self._plan, persistent_workers=lasts)

    def _groups(self, groups: Callable[[Any], Any]) -> list[list[int]]:
        """From one pass over the data. Whole batches are one unit if they share a group."""
        places = list(range(len(self.whole.items)))
        runs = chunks(places, self.whole.batch_size)
        self._plan[:] = plan_of(runs, self.whole)
        owner, first = places, dict[Any, int]()

        def root(at: int) -> int:
            while owner[at] != at:
                owner[at] = owner[owner[at]]
                at = owner[at]
            return at

        with fixed_seed():
            for run, batch in zip(runs, self._loader, strict=True):
                sizes: Any = [len(run) if self.whole.unit == "samples" else None]
                for row, name in enumerate(checked_names("groups", groups(batch), sizes)):
                    at = run[row % len(run)]
                    owner[root(at)] = root(first.setdefault(name, at))
        units = defaultdict(list)
        for at in range(len(owner)):
            units[root(at)].append(at)
        return list(units.values())

    def _cuts(self) -> list[int]:
        """The number of units by the end of each round."""
        total = len(self._units)
        items = _FIRST_ITEMS if self.whole.unit == "samples" else 1
        size = max(_FIRST_UNITS, total * _FIRST_SHARE, items * total / len(self.whole.items))
        count = max(0, math.ceil(math.log(total / size, _GROWTH) - 0.3))
        return [*(math.ceil(size * _GROWTH**at) for at in range(count)), total]

    @property
    def shares(self) -> list[float]:
        """Of the units, by the end of each round."""
        return [end / len(self._units) for end in self._ends]

    def round(self, number: int, in_blocks: bool) -> Round:
        """`in_blocks`: no batch has samples of two blocks, and no unit lies in two blocks."""
        if (key := (number, in_blocks)) not in self._rounds:
            self._rounds[key] = self._planned(*key)
        plan, blocks = self._rounds[key]
        self._plan[:] = plan
        return Round(self.draw(plan), blocks)

    def draw(self, plan: list[Any]) -> Draw:
        whole = self.whole
        return Draw(self._loader, whole.unit, len(whole.items), plan, whole.source)

    def _planned(self, number: int, in_blocks: bool) -> tuple[list[Any], list[int]]:
        units = self._units[self._ends[number - 1] if number else 0 : self._ends[number]]
        share = sum(map(len, self._units[: self._ends[number]])) / BLOCKS
        size = min(self.whole.batch_size, math.ceil(share)) if in_blocks else math.inf
        runs: list[list[int]] = [[]]
        for unit in units:
            if len(runs[-1]) >= size:
                runs.append([])
            runs[-1] += unit
        # In the loader's own order, which may keep like samples together.
        each = batches_of(list(map(sorted, runs)), self.whole, self._settings, self._rebuilt)
        block = {at: (self._next_block + n) % BLOCKS for n, run in enumerate(runs) for at in run}
        self._next_block += len(runs)
        return plan_of(each, self.whole), [block[it[0]] for it in each]
