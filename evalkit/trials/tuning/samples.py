"""The random part of the data that every trial scores, and how it relates to the whole."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset

from evalkit.base.errors import InputError
from evalkit.base.torch_private import loader_copy
from evalkit.batches.padding import named_tensors, padded_lengths
from evalkit.changes.settings import Settings
from evalkit.data.indexed import indexed
from evalkit.data.loaders import length_of
from evalkit.data.rebuilding import batch_size_of, chunks, why_not, with_loader
from evalkit.trials.tuning.lengths import find_length

Plan = list[list[Any]]  # the indices in each batch
_CANDIDATES = 16  # batches, of which the most usual are timed


class Timed(NamedTuple):
    """The samples that a trial is timed on, and the whole as a multiple of them."""

    plan: Plan
    samples: float
    tokens: float  # with padding. A few samples sort less well than all do, so they have more.


class Samples:
    """Whole batches are drawn, so that a loader which already groups lengths keeps its gain.

    Where the source makes its own batches, each counts as one sample. A stream gives its first.
    """

    def __init__(self, batches: Any) -> None:
        self._given = batches
        with_loader(batches, lambda loader: setattr(self, "loader", loader))
        self.loader: Any
        self.is_stream = indexed(self.loader) is None
        self.can_rebatch = not why_not("sort_by", self.loader)
        self._all = self._whole_plan()
        self.total = sum(map(len, self._all))  # 0 if it is not known
        self._order = list(range(len(self._all)))
        if not self.is_stream:
            random.Random(0).shuffle(self._order)
        self.length: Callable[[Any], Any] | None = None
        self._lengths: dict[Any, float] = {}
        self._measured: Plan = []  # the batches whose lengths are known
        self._is_padded = False
        self._timed: dict[tuple[Any, ...], Timed] = {}
        self.draw(1)

    def _whole_plan(self) -> Plan:
        if self.is_stream or not isinstance(self.loader, DataLoader):
            return [[index] for index in range(length_of(self.loader) or 0)]
        if self.can_rebatch:
            return [list(batch) for batch in self.loader.batch_sampler or ()]
        return [[entry] for entry in self.loader.sampler]

    def draw(self, count: int) -> None:
        """Take this many batches. It is an odd number of samples, so that a mean of the batches'
        means shows, as it would with the short last batch of the whole."""
        plan = [self._all[at] for at in sorted(self._order[:count])]
        self.plan = [[index] for index in range(count)] if self.is_stream else plan
        self.is_all = 0 < len(self._all) <= count
        can_shorten = plan and len(plan[-1]) != 2  # a model that squeezes may fail on one sample
        if self.can_rebatch and not self.is_all and self.count % 2 == 0 and can_shorten:
            self.plan = list(filter(None, [*plan[:-1], plan[-1][:-1]]))
        self.batches = self.loading(self.plan)
        self._timed.clear()

    @property
    def count(self) -> int:
        return sum(map(len, self.plan))

    @property
    def batch_size(self) -> int:
        return batch_size_of(self.loader) or round(self.total / len(self._all))

    def loading(self, plan: Plan) -> Any:
        """The user's batches, cut down to a plan."""

        def cut(loader: Any) -> Any:
            entries = [batch[0] for batch in plan]
            if self.is_stream:
                return _First(loader, len(plan))
            if not isinstance(loader, DataLoader):
                part = Subset(loader, entries)
                return list(part) if isinstance(loader, Sequence) else part  # type: ignore[call-overload]
            changes = {"batch_sampler": plan} if self.can_rebatch else {"sampler": entries}
            return loader_copy(loader, **changes)

        return with_loader(self._given, cut)

    def as_batched(self, settings: Settings, plan: Plan | None = None) -> Plan:
        """The batches that `evaluate` makes of a plan."""
        plan = self.plan if plan is None else plan
        if not (settings.batch_size or settings.sort_by):
            return plan
        indices = [index for batch in plan for index in batch]
        if settings.sort_by:
            indices.sort(key=self._lengths.__getitem__, reverse=True)
        return chunks(indices, settings.batch_size or self.batch_size)

    def measure_lengths(self, length: Callable[[Any], Any] | None, seconds: float) -> None:
        """Of the drawn samples, and of as many others as there is time for."""
        indices = (index for at in self._order for index in self._all[at])
        if not self.can_rebatch or not all(type(it) is int for it in self.plan[0]):
            return
        dataset, until = self.loader.dataset, time.monotonic() + seconds
        first = itertools.takewhile(lambda _: time.monotonic() < until, indices)
        length = length or find_length([dataset[it] for it in itertools.islice(first, 24)])
        if length is None:
            return
        read: list[int] = []
        for at in self._order:
            if len(read) >= len(self.plan) + 1 and time.monotonic() > until:
                break
            self._lengths |= {it: _checked(length(dataset[it])) for it in self._all[at]}
            read.append(at)
        self.length, self._measured = length, [self._all[at] for at in sorted(read)]
        pair = [self.longest(1) + self.longest(len(self._lengths))[-1:]]
        self._is_padded = any(real < width for real, width in self._shortest_and_width(pair))
        self._timed.clear()

    @property
    def knows_all_lengths(self) -> bool:
        return len(self._measured) == len(self._all)

    def longest(self, count: int) -> list[Any]:
        return sorted(self._lengths, key=self._lengths.__getitem__, reverse=True)[:count]

    @property
    def most(self) -> int:
        """The largest batch that can be timed."""
        return len(self._lengths) or self.total

    def hardest(self, size: int) -> list[Any]:
        """A batch of the longest samples, and then the shortest two, as one may be squeezed."""
        extra = 1 if size <= 2 else 2
        drawn = (index for at in self._order for index in self._all[at])
        ranked = self.longest(len(self._lengths)) or list(itertools.islice(drawn, size + extra))
        return ranked[:size] + ranked[size:][-extra:]

    def short_to_long(self, count: int) -> list[Any]:
        """Up to this many samples, evenly spread from a short one to a long one."""
        drawn = (index for at in self._order for index in self._all[at])
        some = list(itertools.islice(self._lengths or drawn, 4 * count))
        some.sort(key=lambda index: self._lengths.get(index, 0))
        return [
            some[at] for at in sorted({it * (len(some) - 1) // (count - 1) for it in range(count)})
        ]

    def to_time(self, settings: Settings, overlaps: bool) -> Timed:
        """`overlaps` says that work on one batch goes on beside the next."""
        if (key := (settings.batch_size, bool(settings.sort_by), overlaps)) not in self._timed:
            plan = self._enough_for(settings, 4 if overlaps else 2 if settings.sort_by else 1)
            samples = tokens = max(1.0, self.total / sum(map(len, plan)))
            if self._measured and (part := self._tokens_each(self.as_batched(settings, plan))):
                tokens *= self._tokens_each(self.as_batched(settings, self._measured)) / part
            self._timed[key] = Timed(plan, samples, samples if self.is_all else tokens)
        return self._timed[key]

    def _enough_for(self, settings: Settings, count: int) -> Plan:
        """The drawn samples if they fill `count` batches, or else usual batches of a whole pass."""
        if self.is_all or not (settings.batch_size or settings.sort_by):
            return self.plan
        size = settings.batch_size or self.batch_size
        if size * count <= self.count + 1:
            return self.plan
        batches = self.as_batched(settings, self._measured or self._all)
        full = [it for it in batches if len(it) == size] or batches
        some = full[:: -(-len(full) // _CANDIDATES)]
        usual = self._tokens_each(batches)
        excess = [self._tokens_each([it]) - usual for it in some]
        choices = itertools.combinations(range(len(some)), min(count, len(some)))
        return [some[at] for at in min(choices, key=lambda it: abs(sum(excess[at] for at in it)))]

    def _tokens_each(self, batches: Plan) -> float:
        """For a sample, with its padding. It is 1 where there are no lengths."""
        lengths = [[self._lengths.get(it, 1) for it in batch] for batch in batches]
        tokens = sum(max(it) * len(it) if self._is_padded else sum(it) for it in lengths)
        return tokens / sum(map(len, batches))

    def fixed_padding(self) -> tuple[int, float] | None:
        """The length that even a sample on its own is padded to, and the share of padding."""
        if not self.can_rebatch:
            return None
        alone = [[index] for batch in self.plan for index in batch][:12]
        shapes = self._shortest_and_width(alone)
        if len(shapes) < 2 or len({width for _, width in shapes}) > 1:
            return None
        width = shapes[0][1]
        share = 1 - sum(length for length, _ in shapes) / (width * len(shapes))
        return (width, share) if width >= 16 and share > 0.25 else None

    def _shortest_and_width(self, plan: Plan) -> list[tuple[int, int]]:
        """For each batch: its shortest sequence, and what that is padded to. Or else nothing."""
        options = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}
        loader = loader_copy(self.loader, batch_sampler=plan, timeout=0, **options)
        try:
            found = [padded_lengths(named_tensors(batch)) for batch in loader]
        except Exception:  # its dataset may need a worker, or its collate function other samples
            return []
        return [(int(it[0].min()), it[1]) for it in found if it] if all(found) else []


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
