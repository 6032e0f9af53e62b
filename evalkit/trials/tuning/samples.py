"""The few batches that stand for a whole pass in a trial."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from evalkit.base import clock
from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import is_shared
from evalkit.batches.lengths import find_length, sizes_in
from evalkit.batches.padding import named_tensors, padded_lengths
from evalkit.changes.change import Alters, Change
from evalkit.changes.settings import rebuilt, settings_of
from evalkit.data.indexed import indexed
from evalkit.data.loaders import length_of
from evalkit.data.plans import Plan, indices_in, spread
from evalkit.data.reading import of_each
from evalkit.data.rebuilding import (
    batch_size_of,
    follows_its_plan,
    loading,
    opened,
    own_way,
    role_of,
    why_no_plan,
    with_loader,
)

T = TypeVar("T")

_WAYS = 8  # to choose the batches of a run
_ASSUMED_BATCHES = 1000  # of a stream that is too long to count


class Outline(NamedTuple):
    """A pass under some changes, as far as it is known without running it."""

    plan: Plan  # in the order of their work
    work: float  # of the whole pass
    seconds: float = 0.0  # that making the whole plan takes


class Samples:
    """Where the source makes its own batches, each counts as one sample.

    A stream gives its first batches. Any other source gives some from all over its plan.
    """

    def __init__(self, batches: Any, seconds: float) -> None:
        """`seconds` is the time to count a stream in, and again to read the samples' lengths."""
        self.given, self.loader, self._seconds = batches, opened(batches).loader, seconds
        self._source = indexed(self.loader, on_ranks=is_shared(batches))
        self.why_no_plan = why_no_plan(self.loader)
        if self._source is not None and not follows_its_plan(self.loader):
            self._source, self.why_no_plan = None, self.why_no_plan or own_way(self.loader)
        self.is_stream, self.can_regroup = self._source is None, not self.why_no_plan
        self.is_counted = True
        entries: Any = range(self._count()) if self._source is None else self._source.plan()
        self.plan = [list(map(_plain, it)) if self.can_regroup else [it] for it in entries]
        self.total = sum(map(len, self.plan))
        self.length: Callable[[Any], Any] | None = None
        self._lengths: dict[int, float] = {}
        self._plans: dict[tuple[Change, ...], tuple[Plan, float]] = {(): (self.plan, 0.0)}
        self._outlines: dict[tuple[Change, ...], Outline] = {}

    def _count(self) -> int:
        if count := length_of(self.loader):
            return count
        stream = iter(self._stream)
        count = sum(1 for _ in self._in_time(itertools.islice(stream, _ASSUMED_BATCHES)))
        self.is_counted = next(stream, stream) is stream
        return count if self.is_counted else _ASSUMED_BATCHES

    def _in_time(self, items: Iterable[T], fewest: int = 1) -> Iterator[T]:
        """The time counts from the first item, which may have waited for workers to start."""
        until = math.inf
        for done, item in enumerate(items, 1):
            yield item
            until = min(until, clock.now() + self._seconds)
            if done >= fewest and clock.now() > until:
                return

    def measure_lengths(self, length: Callable[[Any], Any] | None) -> None:
        """If there is no time to read all samples, the trials keep to the batches that were."""
        if not self.can_regroup or not all(type(it) in (int, str) for it in self.plan[0]):
            return
        order = random.Random(0).sample(range(len(self.plan)), len(self.plan))
        indices = indices_in(self.plan[at] for at in order)
        if length is not None:
            self._measure(length, order, indices)
            return
        # A guess may not fit every sample. If the dataset itself fails, a run will report it.
        with contextlib.suppress(Exception):
            some = of_each(sizes_in, indices[:32], self.loader)
            if guess := find_length(list(self._in_time(some, fewest=2))):
                self._measure(guess, order, indices)

    def _measure(self, length: Callable[[Any], Any], order: list[int], indices: list[Any]) -> None:
        lengths = map(_checked, of_each(length, indices, self.loader))
        read = {
            at: list(zip(self.plan[at], lengths, strict=False))
            for at in self._in_time(order, fewest=2)
        }
        self.length, self._lengths = length, dict(itertools.chain(*read.values()))
        self._plans = {(): ([self.plan[at] for at in sorted(read)], 0.0)}

    @property
    def known(self) -> int:
        """How many samples the trials draw from."""
        return sum(map(len, self._plans[()][0]))

    def batch_size(self, changes: Sequence[Change]) -> int:
        own = batch_size_of(self.loader) or round(self.total / len(self.plan))
        return settings_of(changes).batch_size or own

    def length_at(self, index: Any) -> float:
        return max(self._lengths.get(index, 1.0), 1.0) if self._lengths else 1.0

    def work(self, batch: list[Any]) -> float:
        """Its tokens with their padding, or else its samples."""
        return len(batch) * max(map(self.length_at, batch)) if self._lengths else len(batch)

    def outline(self, changes: Sequence[Change]) -> Outline:
        if (
            key := tuple(it for it in changes if it.alters is Alters.BATCHES)
        ) not in self._outlines:
            (plan, seconds), scale = self._planned(key), self.total / self.known
            work = sum(map(self.work, plan)) * scale
            self._outlines[key] = Outline(sorted(plan, key=self.work), work, seconds * scale)
        return self._outlines[key]

    def _planned(self, changes: tuple[Change, ...]) -> tuple[Plan, float]:
        """Each step is kept, so that the samples are sorted once for all batch sizes."""
        if changes not in self._plans:
            plan, seconds = self._planned(changes[1:])
            began, plan = clock.now(), changes[0].on_plan(plan, self.loader)
            self._plans[changes] = plan, seconds + clock.now() - began
        return self._plans[changes]

    def some_of(self, plan: Plan, count: int) -> Plan:
        """A batch to begin with, and then `count` more, whose mean work is near that of all."""
        if self.is_stream:
            return plan[: count + 1]
        first, rest = plan[len(plan) // 2], plan[: len(plan) // 2] + plan[len(plan) // 2 + 1 :]
        if count >= len(rest):
            return [first, *rest]
        usual = sum(map(self.work, spread(rest, 1000))) / min(len(rest), 1000)
        ways = min(_WAYS, len(rest) // count)
        choices = (spread(rest, count * ways)[at::ways] for at in range(ways))
        return [first, *min(choices, key=lambda it: abs(sum(map(self.work, it)) - usual * count))]

    def loading(self, plan: Plan, changes: Sequence[Change]) -> Any:
        """The user's batches, cut down to a plan that already has the changes to it."""
        if (source := self._source) is None:
            return with_loader(self.whole(changes), lambda it: _First(it, len(plan)))
        entries = plan if self.can_regroup else indices_in(plan)
        copied = [it for it in changes if it.needs_a_copy]

        def cut(loader: Any) -> Any:
            if copied or not self.has_lasting_workers:
                return loading(loader, entries)
            return source.load(entries)

        others = settings_of([it for it in copied if it.alters is not Alters.BATCHES])
        return rebuilt(with_loader(self.given, cut), others, on_ranks=False)

    def whole(self, changes: Sequence[Change]) -> Any:
        """As `evaluate` will load it. The user's own lasting workers are never started or moved."""
        if any(it.needs_a_copy for it in changes) or not self.has_lasting_workers:
            return rebuilt(self.given, settings_of(changes), on_ranks=False)
        source = self._source
        loader = self._stream if source is None else source.load(source.plan())
        return with_loader(self.given, lambda _: loader)

    def close(self) -> None:
        """Ends the lasting workers of our own copy."""
        self._source = None

    @property
    def has_lasting_workers(self) -> bool:
        return bool(getattr(self.loader, "persistent_workers", False))

    @functools.cached_property
    def _stream(self) -> Any:
        if not self.has_lasting_workers:
            return self.loader
        return loading(self.loader, getattr(self.loader, role_of(self.loader)))

    def fixed_padding(self) -> tuple[int, float] | None:
        """The length that even a sample on its own is padded to, and the share of padding."""
        if not self.can_regroup:
            return None
        alone = [[index] for index in spread(indices_in(spread(self.plan, 12)), 12)]
        shapes: list[tuple[int, int]] = []
        try:
            for batch in loading(self.loader, alone):
                if (found := padded_lengths(named_tensors(batch))) is None:
                    return None
                shapes.append((int(found[0].min()), found[1]))
        except Exception:  # its collate function may need more than one sample
            return None
        if len(shapes) < 2 or len(widths := {width for _, width in shapes}) > 1:
            return None
        share = 1 - sum(length for length, _ in shapes) / (max(widths) * len(shapes))
        return (max(widths), share) if max(widths) >= 16 and share > 0.25 else None


def _plain(index: Any) -> Any:
    """A sampler may give NumPy's integers, or tensors."""
    return index.item() if getattr(index, "ndim", None) == 0 else index


def _checked(length: Any) -> float:
    try:
        return float(length)
    except (TypeError, ValueError):
        raise InputError(f"length must give a number for a sample, not {length!r}.") from None


class _First:
    def __init__(self, source: Iterable[Any], count: int) -> None:
        self._source, self._count = source, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._source, self._count)
