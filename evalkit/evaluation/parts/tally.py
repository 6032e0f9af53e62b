"""What the loop notes about each batch beside the metrics, and when a time limit ends it."""

import itertools
import zlib
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base import clock
from evalkit.base.errors import InputError
from evalkit.batches.counting import count_samples
from evalkit.batches.walking import children, leaves
from evalkit.distributed.gather_scatter import Rounds
from evalkit.evaluation.parts.blocks import Keys, keys_of
from evalkit.evaluation.parts.drawing import Draw, Wanted
from evalkit.evaluation.parts.places import Places
from evalkit.evaluation.parts.score_trees import plain
from evalkit.timing.phases import SAMPLE_NOTES, Wait

Names = list[int | str]


class Entry(NamedTuple):
    places: list[Any]
    ids: Names | None
    groups: Names | None
    keys: Keys  # of each sample's group, or else of its id, or else of its place
    splits: bool  # a metric's rows stand for the samples in turn, and each was drawn by itself
    checksums: Any  # of each sample's target

    @property
    def for_wrappers(self) -> tuple[bytes, bool]:
        """The last argument of their `update`."""
        return self.keys.tobytes(), self.splits

    def samples(self, output: Any, target: Any) -> int | None:
        return count_samples(output, target) if self.ids is None else len(self.ids)


class Tally:
    def __init__(self, wanted: Wanted, draw: Draw, rounds: Rounds | None) -> None:
        self._wanted, self._draw, self._rounds = wanted, draw, rounds
        self.places = Places(draw.plan, draw.source, rounds is not None)
        self.entries: dict[int, Entry] = {}  # by the batch's index

    def entry(self, batch: Any, output: Any, target: Any, samples: int | None) -> Entry:
        """Before the metrics get the batch, as one may change it."""
        with SAMPLE_NOTES:
            return self._entry(batch, output, target, samples)

    def _entry(self, batch: Any, output: Any, target: Any, samples: int | None) -> Entry:
        wanted = self._wanted
        ids = checked_names("ids", wanted.ids(batch), [samples]) if wanted.ids else None
        sizes = [len(ids) if ids is not None else samples]
        if sizes == [None]:
            parts = batch if isinstance(batch, tuple | list) else (batch,)
            sizes = [self.places.size, count_samples(*parts), count_samples(output, target)]
        groups = checked_names("groups", wanted.groups(batch), sizes) if wanted.groups else None
        size = next((it for it in sizes if it is not None), None) if groups is None else len(groups)
        places = self.places.take(1 if size is None else size)
        keys = keys_of(groups or ids or places)
        # Where time comes first, a row of the target is no sample.
        is_across = torch.is_tensor(target) and target.ndim > 1 and target.size(0) != size
        came_together = self._draw.unit == "batches" and len(set(keys.tolist())) > 1
        splits = size is not None and not is_across and not came_together
        checksums = _checksums(target, len(keys)) if size else 0.0
        return Entry(places, ids, groups, keys, splits, checksums)

    def until(self, feed: Iterator[Any], seconds: float) -> Iterator[Any]:
        """The ranks stop at the same step, so that they have scored the draw's first batches."""
        rounds, deadline = self._rounds, clock.now() + seconds
        for step in itertools.count():
            item = next(feed, None)
            votes = [(item is not None, step > 0 and clock.now() >= deadline)]
            if rounds is not None:
                with Wait.ranks:
                    votes = rounds.agree(votes[0], list)
            more, late = map(any, zip(*votes, strict=True))
            if not more or (late and step * len(votes) % self._draw.stride == 0):
                return
            if item is not None:
                yield item

    def finish(self) -> None:
        """Every rank gets every entry."""
        self.entries = {
            at: it._replace(checksums=torch.as_tensor(it.checksums).cpu().numpy())
            for at, it in self.entries.items()
        }
        if self._rounds is not None:
            with Wait.ranks:
                for theirs in self._rounds.agree(self.entries, list):
                    self.entries |= theirs


def checked_names(option: str, names: Any, sizes: list[int | None]) -> Names:
    if not isinstance(names := plain(names), list | tuple | range):
        raise InputError(
            f"{option}= must give a list or a tensor with an item for each sample, not {names!r}."
        )
    if (known := [it for it in sizes if it is not None]) and len(names) not in known:
        raise InputError(f"{option}= gave {len(names)} {option} for a batch of {known[0]} samples.")
    return [int(it) if isinstance(it := plain(one), Integral) else str(it) for one in names]


def _checksums(target: Any, size: int) -> Any:
    """A sum for each sample, to which padding with 0 or -100 adds nothing."""
    total = torch.zeros(size, device="cpu")
    for _, leaf in leaves(target, into_lists=False):
        if isinstance(leaf, list) and len(leaf) == size:
            sums = torch.tensor([_sum(it) for it in leaf], device="cpu")
        elif (numbers := _positive(leaf)) is not None and numbers.shape[:1] == (size,):
            sums = numbers.unsqueeze(-1).flatten(1).sum(1)
        else:
            sums = torch.full([size], _sum(leaf) / size, device="cpu")
        total = total.to(sums.device) + sums if total.is_cpu else total + sums.to(total.device)
    return total


def _sum(value: Any) -> float:
    if children(value) is not None:
        return sum(_sum(leaf) for _, leaf in leaves(value))
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="replace")) % 1000
    if isinstance(value, Real):
        return float(value) if 0 < float(value) < np.inf else 0.0
    return 0.0 if (numbers := _positive(value)) is None else float(numbers.sum())


def _positive(array: Any) -> torch.Tensor | None:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        array = torch.from_numpy(np.array(array, np.float32))
    if not torch.is_tensor(array) or array.layout is not torch.strided:
        return None
    if array.is_complex() or array.is_nested or array.is_quantized:
        return None
    return array.detach().as_subclass(torch.Tensor).float().nan_to_num(0, 0, 0).relu()
