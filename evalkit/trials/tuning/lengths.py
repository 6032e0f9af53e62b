"""Finds the part of a sample whose length varies."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from evalkit.batches.walking import Path, children


@dataclass(frozen=True, repr=False)
class Length:
    """`sample -> length`. It prints as the function that it is."""

    path: Path
    dimension: int

    def __call__(self, sample: Any) -> int:
        part = functools.reduce(operator.getitem, self.path, sample)
        return part.shape[self.dimension] if self.dimension else len(part)

    def __repr__(self) -> str:
        part = "sample" + "".join(f"[{key!r}]" for key in self.path)
        size = f"{part}.shape[{self.dimension}]" if self.dimension else f"len({part})"
        return f"lambda sample: {size}"


def find_length(samples: Sequence[Any]) -> Length | None:
    """Token ids, or else the first array or list that varies, or else a text."""
    sizes = defaultdict(list)
    for sample in samples:
        for rank, length, size in _sizes(sample, ()):
            sizes[rank, length].append(size)
    varying = [key for key, seen in sizes.items() if len(seen) == len(samples) and _varies(seen)]
    return min(varying, key=lambda key: key[0])[1] if varying else None


def _varies(sizes: list[int]) -> bool:
    return min(sizes) < 0.8 * max(sizes)


def _sizes(value: Any, path: Path) -> Iterator[tuple[int, Length, int]]:
    """Each with its rank as a choice, of which 0 is the best."""
    rank = 0 if path[-1:] == ("input_ids",) else 1
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from ((rank, Length(path, at), size) for at, size in enumerate(value.shape))
    elif isinstance(value, str):
        yield 2, Length(path, 0), len(value)
    elif len(path) < 3 and (inside := children(value)) is not None:
        if isinstance(value, list | tuple):
            yield rank, Length(path, 0), len(value)
        for key, child in list(inside)[:16] if len(value) <= 16 or not path else ():
            yield from _sizes(child, (*path, key))
