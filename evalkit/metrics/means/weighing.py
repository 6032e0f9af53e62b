"""Joins the batches' means into the mean of all the data, or says that it cannot.

Each way to weigh the batches is summed, and one is chosen at the end, from all that was seen. So
the choice does not depend on the order of the batches, or on which worker had them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from evalkit.base.errors import InputError
from evalkit.batches.walking import leaves
from evalkit.metrics.means.denominators import Number, Term, number
from evalkit.metrics.sums import Sum

_FIX = (
    "Pass weight=. For a mean over tokens, that is their number, as in weight=lambda output, "
    "labels: (labels != -100).sum(), with labels[:, 1:] for a causal language model. For a mean "
    "over samples, it is weight=lambda output, target: len(target). If fn ends in a root or an "
    "exp, as for RMSE, leave that out instead, and take it of the score, or use Perplexity()."
)
UNCOUNTED = (
    "Mean cannot tell how many samples this batch holds. "
    "Say so with weight=, as in Mean(fn, weight=lambda output, target: len(target))."
)


class Seen(NamedTuple):
    """What one batch showed."""

    terms: tuple[Term, ...]
    samples: int | None
    shapes: tuple[tuple[int, ...], ...] | None  # of a sample's target
    tokens: dict[str, Number]  # counts that show whether the samples differ in their tokens

    @classmethod
    def of(cls, terms: tuple[Term, ...], tokens: Number, args: Any, samples: int | None) -> "Seen":
        """`tokens` is the watcher's count, which includes the terms' own."""
        targets = _targets(args)
        counts = {"all": tokens}
        if any(it.is_opaque for it in terms):
            counts["unfollowed"] = tokens - sum(it.size for it in terms if it.is_own)
            counts["ignored"] = sum(count for it in targets for count in _marked_as_ignored(it))
        return cls(terms, samples, tuple(tuple(it.shape[1:]) for it in targets), counts)


def _targets(args: Any) -> list[Any]:
    """The arrays of the target, or of the output if there is no target."""
    for part in (args[1:], args[:1]):
        part = tuple(it.get("labels", it) if isinstance(it, Mapping) else it for it in part)
        found = [it for _, it in leaves(part, into_lists=False)]
        arrays = [it for it in found if getattr(it, "ndim", 0)]
        if arrays or any(isinstance(it, list) for it in found):
            return [it for it in arrays if not getattr(it, "is_nested", False)]
    return []


def _marked_as_ignored(target: Any) -> Iterator[Number]:
    """How many labels have one of the values that by custom mean padding or no label."""
    if isinstance(target, torch.Tensor) and target.dtype in (torch.int64, torch.int32):
        if target.is_sparse:
            return
        for mark in (-100, -1, 255)[: target.ndim]:  # -1 is a sample's label too, and 255 a token
            yield number((target == mark).sum())


class _Range:
    """Whether a number differs between batches. On a device it is not read until that is asked."""

    def __init__(self) -> None:
        self._ends: dict[Any, tuple[Number, Number]] = {}

    def add(self, value: Number) -> None:
        device = getattr(value, "device", None)
        low, high = self._ends.get(device, (value, value))
        least, most = (min, max) if device is None else (torch.minimum, torch.maximum)
        self._ends[device] = least(low, value), most(high, value)

    def read(self) -> list[float]:
        return [float(end) for ends in self._ends.values() for end in ends]

    def merge(self, other: "_Range") -> None:
        for end in other.read():
            self.add(end)

    def varies(self) -> bool:
        ends = self.read() or [0.0]
        return not math.isclose(min(ends), max(ends), rel_tol=1e-6, abs_tol=1e-6)


class Weighing:
    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, int], Sum] = defaultdict(Sum)  # by name and term
        self._per_sample: defaultdict[str | int, _Range] = defaultdict(_Range)  # by name or term
        self._kinds: set[tuple[str, ...]] = set()  # of a batch's terms
        self._own: set[int] = set()  # the terms with a count of their own
        self._sizes: set[int | None] = set()
        self._shapes: set[Any] = set()

    def add(self, seen: Seen) -> None:
        samples = seen.samples
        self._sizes.add(samples)
        if seen.shapes is not None and len(self._shapes) < 2:
            self._shapes.add(seen.shapes)
        self._kinds.add(tuple(map(_kind, seen.terms)))
        for at, term in enumerate(seen.terms):
            if samples:
                self._sums["by samples", at].add(term.value * samples)
            if term.size is not None:
                self._sums["by count", at].add(weighted(term.value, term.size))
                self._sums["count", at].add(term.size)
                self._sums["left out", at].add(term.left_out)
                self._per_sample[at].add(term.size / (samples or 1))
            if term.is_own:
                self._own.add(at)
        for name, count in seen.tokens.items():
            self._per_sample[name].add(count / (samples or 1))
        self._sums["samples", 0].add(samples or 0)

    def merge(self, other: "Weighing") -> None:
        for key, total in other._sums.items():
            self._sums[key].merge(total)
        for name, ends in other._per_sample.items():
            self._per_sample[name].merge(ends)
        self._kinds |= other._kinds
        self._own |= other._own
        self._sizes |= other._sizes
        self._shapes |= other._shapes

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def mean(self) -> float:
        kinds = max(self._kinds, key=len)
        if len(self._kinds) > 1 or self._may_loop_over_samples():
            self._refuse_if_uneven("all", "ignored")
            return sum(map(self._by_samples, range(len(kinds))))
        if "opaque" in kinds:
            self._refuse_if_uneven("unfollowed", "ignored")
        return sum(
            self._of_a_count(at) if kind == "counted" else self._by_samples(at)
            for at, kind in enumerate(kinds)
        )

    def _may_loop_over_samples(self) -> bool:
        """Then each term is one sample's, and not the same loss in every batch."""
        size, *others = self._sizes
        terms = sum(name == "count" for name, _ in self._sums)
        return not others and size is not None and 1 < size <= terms and terms % size == 0

    def _refuse_if_uneven(self, *counts: str) -> None:
        if len(self._shapes) > 1 or any(self._per_sample[name].varies() for name in counts):
            raise InputError(
                "The samples differ in their number of tokens or pixels, and Mean cannot see what "
                f"its fn divides by, so the score would depend on the batch size. {_FIX}"
            )

    def _of_a_count(self, at: int) -> float:
        is_ragged = len(self._shapes) > 1 and self._per_sample[at].varies()
        if is_ragged and self._sizes - {1, None} and not self._read("left out", at):
            raise InputError(
                "The batches differ in length, and Mean's fn leaves no position out. If they are "
                "padded, the score would depend on the batch size, so mask the padding in fn. If "
                "not, pass weight=lambda output, target: target.numel()."
            )
        # Where samples are alike, only a loss over pairs of them has a count that is not theirs.
        if not (is_ragged or at in self._own or None in self._sizes):
            return self._by_samples(at)
        count = self._read("count", at)
        return self._read("by count", at) / count if count else math.nan

    def _by_samples(self, at: int) -> float:
        if None in self._sizes:
            raise InputError(UNCOUNTED)
        samples = self._read("samples", 0)
        return self._read("by samples", at) / samples if samples else math.nan

    def _read(self, name: str, at: int) -> float:
        return float(self._sums.get((name, at), Sum()).read())


def _kind(term: Term) -> str:
    if term.is_opaque:
        return "opaque"
    return "by samples" if term.size is None else "counted"


def weighted(mean: Number, weight: Number) -> Number:
    """A batch of weight 0, say one wholly ignored, has the mean NaN and counts for nothing."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight == 0, 0.0, mean * weight)
    return mean * weight if weight else 0.0
