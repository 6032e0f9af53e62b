"""How samples fall into the blocks that a jackknife leaves out. No seed plays a part.

Both rules take their own results too, so a worker can apply them to what it has seen so far.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]

_BLOCKS, _MOST = 20, 40


def keys_of(names: Sequence[Any]) -> Keys:
    """A hash of each, which is the same in every process, and is never the number of a block."""
    bits = np.array([it % 2**64 if type(it) is int else _number(it) for it in names], np.uint64)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's mixer
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(factor)
    return ((bits ^ bits >> np.uint64(31)) >> np.uint64(2)).astype(np.int64) + _BLOCKS


def _number(name: Any) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest())


def by_key(keys: Keys) -> Keys:
    """Each group is a block while there are few. More are dealt into 20."""
    are_few = keys.min(initial=_BLOCKS) == _BLOCKS and len(np.unique(keys)) <= _MOST
    return keys if are_few else keys % _BLOCKS


def by_batch(batches: Keys) -> Keys:
    """Each batch is a block while there are few. More are joined to their neighbours."""
    shift = (int(batches.max(initial=0)) // _MOST).bit_length()
    return batches >> shift << shift


def divides(keys: Keys, rows: int) -> bool:
    """Whether each sample can have the same number of rows, as when its tokens are flattened."""
    return len(keys) > 0 and rows % len(keys) == 0


def key_of_batch(index: int) -> int:
    """For the samples of a batch that cannot be taken apart."""
    return int(keys_of([("batch", index)])[0])


class Split:
    """Samples in blocks. `of` has the number of each sample's block among `names`."""

    def __init__(self, blocks: Keys) -> None:
        self.names, self.of, self.sizes = np.unique(blocks, return_inverse=True, return_counts=True)

    def sums(self, values: Any) -> NDArray[Any]:
        return np.bincount(self.of, values, len(self.names))

    def means_without_each(self, totals: Any, weights: Any) -> NDArray[Any]:
        totals, weights = self.sums(totals), self.sums(weights)
        with np.errstate(all="ignore"):
            return (totals.sum() - totals) / (weights.sum() - weights)
