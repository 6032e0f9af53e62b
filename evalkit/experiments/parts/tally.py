"""What the loop notes about each batch beside the metrics, and when a time limit ends it."""

import itertools
import time
import zlib
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.errors import InputError
from evalkit.batches.counting import count_samples
from evalkit.batches.walking import leaves
from evalkit.distributed.gather_scatter import Rounds
from evalkit.experiments.parts.score_trees import plain
from evalkit.timing.phases import Wait


class Entry(NamedTuple):
    samples: int | None
    ids: list[int | str] | None
    checksum: Any  # of the target


class Tally:
    def __init__(self, ids: Callable[[Any], Any] | None, rounds: Rounds | None) -> None:
        self._ids, self._rounds = ids, rounds
        self.entries: dict[int, Entry] = {}  # by the batch's index
        self.ran_out_of_time = False

    def entry(self, batch: Any, output: Any, target: Any, samples: int | None) -> Entry:
        """Before the metrics get the batch, as one may change it."""
        if self._ids is None:
            counted = count_samples(output, target) if samples is None else samples
            return Entry(counted, None, _checksum(target))
        ids = _checked(self._ids(batch))
        if samples not in (None, len(ids)):
            raise InputError(f"ids= gave {len(ids)} ids for a batch of {samples} samples.")
        return Entry(len(ids), ids, _checksum(target))

    def until(self, feed: Iterator[Any], seconds: float, stride: int) -> Iterator[Any]:
        """The ranks stop at the same step, so that they have scored the draw's first batches."""
        rounds, deadline = self._rounds, time.monotonic() + seconds
        for step in itertools.count():
            item = next(feed, None)
            votes = [(item is not None, step > 0 and time.monotonic() >= deadline)]
            if rounds is not None:
                with Wait.ranks:
                    votes = rounds.agree(votes[0], list)
            more, late = map(any, zip(*votes, strict=True))
            self.ran_out_of_time = more and late and step * len(votes) % stride == 0
            if self.ran_out_of_time or not more:
                return
            if item is not None:
                yield item

    def finish(self) -> None:
        """Every rank gets every entry."""
        self.entries = {
            at: it._replace(checksum=float(it.checksum)) for at, it in self.entries.items()
        }
        if self._rounds is not None:
            with Wait.ranks:
                for theirs in self._rounds.agree(self.entries, list):
                    self.entries |= theirs


def _checked(ids: Any) -> list[int | str]:
    if not isinstance(ids := plain(ids), list | tuple | range):
        raise InputError(
            f"ids= must give a list or a tensor with an id for each sample, not {ids!r}."
        )
    return [int(it) if isinstance(it := plain(one), Integral) else str(it) for one in ids]


def _checksum(target: Any) -> Any:
    """A sum over samples, to which padding with 0 or -100 adds nothing."""
    total: Any = 0.0
    for _, leaf in leaves(target):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            total += float(np.fmax(leaf, 0).sum(dtype=float))
        elif (
            isinstance(leaf, torch.Tensor)
            and leaf.layout is torch.strided
            and not leaf.is_complex()
        ):
            positive = leaf.detach().as_subclass(torch.Tensor).float().nan_to_num(0, 0, 0).relu()
            total = total + (float(positive.sum()) if leaf.is_cpu else positive.sum())
        elif isinstance(leaf, str):
            total += zlib.crc32(leaf.encode(errors="replace")) % 1000
        elif isinstance(leaf, Real) and 0 < float(leaf) < np.inf:
            total += float(leaf)
    return total
