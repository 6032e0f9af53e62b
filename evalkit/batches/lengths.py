"""Finds the part of a sample whose length varies."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from evalkit.batches.walking import Path, children, leaves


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


Sizes = dict[tuple[int, Length], int]  # each has a rank as a choice, of which 0 is the best
_TEXT = 2


def sizes_in(sample: Any) -> Sizes:
    """Beside an array, a text is a name or a caption, and its length is not the sample's."""
    sizes = {(rank, length): size for rank, length, size in _sizes(sample, ())}
    has_an_array = any(getattr(leaf, "ndim", 0) for _, leaf in leaves(sample, width=16))
    return {key: it for key, it in sizes.items() if not (has_an_array and key[0] == _TEXT)}


def find_length(samples: Sequence[Sizes]) -> Length | None:
    """Token ids, or else the first array or list that varies, or else a text."""
    shared = [key for some in samples[:1] for key in some if all(key in it for it in samples)]
    varying = [key for key in shared if _varies([it[key] for it in samples])]
    return min(varying, key=lambda key: key[0])[1] if varying else None


def _varies(sizes: list[int]) -> bool:
    return min(sizes) < 0.8 * max(sizes)


def _sizes(value: Any, path: Path) -> Iterator[tuple[int, Length, int]]:
    rank = 0 if path[-1:] == ("input_ids",) else 1
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from ((rank, Length(path, at), size) for at, size in enumerate(value.shape))
    elif isinstance(value, str):
        yield _TEXT, Length(path, 0), len(value)
    elif len(path) < 3 and (inside := children(value)) is not None:
        if isinstance(value, list | tuple):
            yield rank, Length(path, 0), len(value)
        for key, child in list(inside)[:16] if len(value) <= 16 or not path else ():
            yield from _sizes(child, (*path, key))
