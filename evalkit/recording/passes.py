"""Finds the validation passes and their batches, from the model calls and the fetches."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.recording.bytecode import loops_of
from evalkit.recording.loop_log import LoaderPass, LoopLog
from evalkit.recording.roles import ModelClasses
from evalkit.recording.stacks import StackTable
from evalkit.recording.training import TrainingClock
from evalkit.timing.record import Stack


class Loop(NamedTuple):
    """A loop in the function that `callers` lead to."""

    callers: Stack
    code: int
    first: int
    last: int


class Shapes:
    """Questions about how stacks relate to each other, and to loops."""

    def __init__(self, stacks: StackTable) -> None:
        self.points, self.models = stacks.points, ModelClasses()
        self._predicts: dict[int, bool] = {}

    def code(self, index: int) -> int:
        return id(self.points[index].function.code)

    def is_model(self, index: int) -> bool:
        """Whether it is a method of a model, or a call of a module."""
        point, code = self.points[index], self.code(index)
        if point.function.draws:
            return False
        if code not in self._predicts:
            self._predicts[code] = self.models.predicts(point.function.module, point.function.code)
        return self._predicts[code] or (point.role is not None and point.role.phase == "predict")

    def _same(self, first: int, second: int) -> bool:
        one, other = self.points[first], self.points[second]
        return one.function is other.function and one.offset == other.offset

    def parting(self, first: Stack, second: Stack) -> int:
        """The depth of the last frame that both run in, or -1."""
        depth = -1
        for depth, (one, other) in enumerate(zip(first, second, strict=False)):
            if one != other and not self._same(one, other):
                return depth - (self.code(one) != self.code(other))
        return depth

    def comes_before(self, stack: Stack, other: Stack) -> bool:
        depth = self.parting(stack, other)
        return depth >= 0 and self.points[stack[depth]].offset < self.points[other[depth]].offset

    def loops(self, stack: Stack) -> list[Loop]:
        """Those that `stack` is in, outermost first."""
        return [
            Loop(stack[:depth], self.code(index), first, last)
            for depth, index in enumerate(stack)
            for first, last in loops_of(self.points[index].function.code)
            if first <= self.points[index].offset <= last
        ]

    def inside(self, stack: Stack, loop: Loop | None) -> bool:
        if loop is None or len(stack) <= (depth := len(loop.callers)):
            return False
        here = stack[depth]
        within = (
            self.code(here) == loop.code and loop.first <= self.points[here].offset <= loop.last
        )
        return within and all(map(self._same, stack, loop.callers))

    def batch_loop(self, sites: list[Stack], fetch: Stack) -> Loop | None:
        """The innermost loop around all these model calls, and around the fetch if there is one."""
        around = [it for it in self.loops(sites[0]) if all(self.inside(s, it) for s in sites[1:])]
        if fetching := [loop for loop in around if self.inside(fetch, loop)]:
            return fetching[-1]
        # A model's own loop, as in `generate`, is part of one batch if there is a loop around it.
        model = next((at for at, index in enumerate(sites[0]) if self.is_model(index)), 2**31)
        outside = [loop for loop in around if len(loop.callers) < model]
        return outside[-1] if outside else around[0] if around else None


@dataclass
class FoundPass:
    loop: Loop | None
    site: Stack  # of the first model call in a batch
    loader: LoaderPass | None
    calls: NDArray[Any]  # rows of the log
    firsts: NDArray[Any]  # the indices of the calls that begin a batch
    starts: NDArray[Any]  # when each batch began
    end: int
    reads_ahead: bool = False
    ends_with_a_fetch: bool = False  # which finds that there are no more batches

    @property
    def start(self) -> int:
        return int(self.starts[0])

    @property
    def samples(self) -> NDArray[Any]:
        """The rows of each batch's first call that has any."""
        rows = self.calls[:, 3]
        with_rows = np.append(np.flatnonzero(rows), len(rows) - 1)
        return rows[with_rows[np.searchsorted(with_rows, self.firsts)]]


def find_passes(log: LoopLog, training: TrainingClock, shapes: Shapes) -> list[FoundPass]:
    calls = np.array(log.calls[: len(log.calls) // 4 * 4], np.int64).reshape(-1, 4)
    trains = np.array([site.trains for site in log.sites[:]], bool)
    calls = calls[~(trains[calls[:, 2]] | training.covers(calls[:, 1]))]
    loaders = [it for it in log.loaders[:] if it.fetches and _feeds(it, calls[:, 0])]
    loaders = _outermost(sorted(loaders, key=lambda it: it.fetches[0]), training, shapes)
    loader_of = np.searchsorted(_take_overs(loaders, calls), calls[:, 0]) - 1
    breaks = np.flatnonzero(np.diff(loader_of) | np.diff(training.count_before(calls[:, 0]))) + 1
    found: list[FoundPass] = []
    for begin, end in itertools.pairwise([0, *breaks.tolist(), len(calls)] if len(calls) else []):
        loader = loaders[loader_of[begin]] if loader_of[begin] >= 0 else None
        found += _passes_in(calls[begin:end], loader, log, shapes)
    # One batch beside a loader's passes is a warm-up, or draws some pictures after an epoch.
    has_a_loader = any(it.loader is not None and len(it.starts) > 1 for it in found)
    return [it for it in found if it.loader is not None or len(it.starts) > 1 or not has_a_loader]


def _outermost(
    loaders: list[LoaderPass], training: TrainingClock, shapes: Shapes
) -> list[LoaderPass]:
    """A loader that splits another's batch makes no passes. One inside training's loop does."""
    found: list[LoaderPass] = []
    for loader in loaders:
        outer = found[-1] if found else None
        if outer is not None and loader.fetches[0] < max(outer.fetches[-1], outer.ended):
            times = np.array([outer.fetches[0], outer.fetches[-1]])
            trains = np.ptp(training.count_before(times)) or training.covers(times).any()
            around = shapes.loops(outer.stack)[-1:]
            if not trains and any(shapes.inside(loader.stack, it) for it in around):
                continue
        found.append(loader)
    return found


def _take_overs(loaders: list[LoaderPass], calls: NDArray[Any]) -> list[int]:
    """When each loader's batches begin to reach the model.

    A loop that reads ahead through several loaders fetches the next one's first batch before the
    model gets this one's last.
    """
    times, starts = [it.fetches[0] for it in loaders], np.ascontiguousarray(calls[:, 0])
    for at, (this, following) in enumerate(itertools.pairwise(loaders)):
        first, last = np.searchsorted(starts, [times[at], following.fetches[0]])
        if len(following.fetches) < 2 or not first < last < len(calls):
            continue
        before = np.searchsorted(this.fetches[:], starts[first:last])
        is_owed = before[0] == 2 and len(np.unique(before)) < len(this.fetches) - bool(this.ended)
        if is_owed and starts[last] < following.fetches[1] and calls[last, 2] == calls[first, 2]:
            times[at + 1] = following.fetches[1]
    return times


def _feeds(loader: LoaderPass, starts: NDArray[Any]) -> bool:
    """Whether a model was called while it ran. One that is read into a list has no batches."""
    first = int(np.searchsorted(starts, loader.fetches[0]))
    return first < len(starts) and (len(loader.fetches) <= 2 or starts[first] < loader.fetches[-1])


def _passes_in(
    calls: NDArray[Any], loader: LoaderPass | None, log: LoopLog, shapes: Shapes
) -> list[FoundPass]:
    """Sites whose calls alternate belong to one loop."""
    sites, firsts = np.unique(calls[:, 2], return_index=True)
    lasts = len(calls) - 1 - np.unique(calls[::-1, 2], return_index=True)[1]
    groups: list[tuple[int, int, list[Stack]]] = []
    for first, last, site in sorted(
        zip(firsts.tolist(), lasts.tolist(), sites.tolist(), strict=True)
    ):
        if groups and first < groups[-1][1]:
            begin, end, stacks = groups.pop()
            groups.append((begin, max(end, last + 1), [*stacks, log.sites[site].stack]))
        else:
            groups.append((first, last + 1, [log.sites[site].stack]))
    fetch = loader.stack if loader else ()
    found: list[FoundPass] = []
    for loop, run in itertools.groupby(groups, lambda group: shapes.batch_loop(group[2], fetch)):
        members = list(run)
        own = calls[members[0][0] : members[-1][1]]
        # A call after the loader's pass may share the epochs' loop with it, but no batch.
        is_over = loader and own[0, 0] > loader.fetches[-1] and any(it.loader for it in found)
        fed = loader if shapes.inside(fetch, loop) and not is_over else None
        found.append(_batched(own, loop, fed, log, shapes))
    return found


def _second_half(sites: NDArray[Any], firsts: NDArray[Any]) -> int:
    """Where the last batch begins if it looks like two, or else 0.

    A loop that reads ahead up to a limit makes no fetch between its last two batches.
    """
    last = sites[firsts[-1] :]
    one = sites[firsts[-2] : firsts[-1]] if len(firsts) > 1 else last[: len(last) // 2]
    return int(firsts[-1]) + len(one) if np.array_equal(last, np.tile(one, 2)) else 0


def _batched(
    calls: NDArray[Any], loop: Loop | None, loader: LoaderPass | None, log: LoopLog, shapes: Shapes
) -> FoundPass:
    end, site = int(calls[-1, 1]), int(calls[0, 2])
    if loader is None:  # the site that comes first is taken to begin each batch
        begins = calls[:, 2] == site
        in_an_inner_loop = shapes.loops(log.sites[site].stack)[-1:] != [loop]
        if in_an_inner_loop and not begins.all():  # it is called several times in a row
            begins[1:] &= ~begins[:-1]
        firsts = np.flatnonzero(begins)
        return FoundPass(loop, log.sites[site].stack, None, calls, firsts, calls[firsts, 0], end)
    fetches = np.array(loader.fetches[:], np.int64)
    before = np.searchsorted(fetches, calls[:, 0])
    firsts = np.flatnonzero(np.diff(before, prepend=-1))
    # A batch begins with the first fetch since the batch before, as a loader may read ahead.
    starts = fetches[np.minimum(np.append(0, before[firsts[1:] - 1]), len(fetches) - 1)]
    # Starting and stopping the loader are no part of a batch, nor are a framework's first hooks.
    asks_again = bool(loader.ended > end)
    ahead = not asks_again and int(before[0]) == 2
    if ahead and not loader.ended and (half := _second_half(calls[:, 2], firsts)):
        firsts, starts = np.append(firsts, half), np.append(starts, calls[half, 0])
    ahead &= len(firsts) > 1
    starts[0], end = fetches[int(ahead)], max(end, int(fetches[-1])) if asks_again else end
    stack = log.sites[site].stack
    return FoundPass(loop, stack, loader, calls, firsts, starts, end, ahead, asks_again)
