"""A model's output for each sample, so that runs with other batches can be compared."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.batches.packing import is_plain
from evalkit.batches.padding import named_tensors, padded_lengths
from evalkit.batches.walking import Path, children, leaves

_VALUES = 1024  # about as many as are kept from each end of an array
_MOST_PARTS = 16  # of one output


class _Ends(NamedTuple):
    """Both corners of one sample's array, as it may be padded on either side."""

    head: NDArray[Any]
    tail: NDArray[Any]  # reversed


class Outputs:
    def __init__(self, wanted: Sequence[Hashable]) -> None:
        self._wanted = set(wanted)
        self._parts: dict[tuple[Path, Path, Hashable], _Ends] = {}
        self._not_by_sample: set[Path] = set()

    def add(self, samples: Sequence[Hashable], inputs: Any, output: Any) -> None:
        """One batch. `samples` names its rows."""
        rows = [(row, key) for row, key in enumerate(samples) if key in self._wanted]
        lengths, width = (rows and padded_lengths(named_tensors(inputs))) or ((), -1)
        for path, part in _batched_parts(output, len(samples)):
            if part is None:
                self._not_by_sample.add(path)
            for row, key in rows if part is not None else ():
                length = int(lengths[row]) if len(lengths) == len(samples) else width
                for inner, array in _arrays(part[row]):
                    self._parts[path, inner, key] = _ends(array, width, length)

    def change_from(self, other: "Outputs") -> float:
        """The largest difference, as a share of the largest value. NaN if nothing lines up.

        For ids and texts, it is the share of the samples that differ.
        """
        pairs = defaultdict(list)
        for key in self._parts.keys() & other._parts.keys():
            if key[0] not in self._not_by_sample | other._not_by_sample:
                pairs[key[:2]].append((other._parts[key], self._parts[key]))
        return max(map(_change, pairs.values()), default=math.nan)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and is_plain(_bare(value))


def _bare(array: Any) -> Any:
    return array.detach().as_subclass(torch.Tensor) if torch.is_tensor(array) else array


def _batched_parts(value: Any, rows: int, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each part that has an item for each sample, and None for any other."""

    def has_rows(it: Any) -> bool:
        return _is_array(it) and it.shape[:1] == (rows,)

    if has_rows(value):
        yield path, _bare(value)
    elif isinstance(value, list) and len(value) == rows and not all(map(has_rows, value)):
        yield path, value
    elif (inside := children(value)) is not None:
        for key, child in list(inside)[:_MOST_PARTS]:
            yield from _batched_parts(child, rows, (*path, key))
    else:
        yield path, None


def _arrays(sample: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(sample, list) and all(isinstance(it, int | float | str) for it in sample):
        sample = np.array(sample)
    for path, leaf in leaves(sample, width=_MOST_PARTS):
        if _is_array(leaf) or isinstance(leaf, int | float | str | np.generic):
            yield path, _bare(leaf) if _is_array(leaf) else np.array(leaf)


def _ends(array: Any, width: int, length: int) -> _Ends:
    most = round(_VALUES ** (1 / max(array.ndim, 1)))
    sizes = [max(1, min(most, length if size == width else size)) for size in array.shape]
    head = array[(*(slice(size) for size in sizes), ...)]
    tail = array[(*(slice(-size, None) for size in sizes), ...)]
    return _Ends(_in_numpy(head), np.flip(_in_numpy(tail)))


def _in_numpy(array: Any) -> NDArray[Any]:
    if torch.is_tensor(array):
        array = (array.cpu().double() if array.is_floating_point() else array).numpy(force=True)
    return np.array(array)


def _overlap(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    if first.ndim != second.ndim:  # as after squeeze()
        first, second = first.reshape(-1), second.reshape(-1)
    shared: Any = (*map(slice, map(min, first.shape, second.shape)), ...)
    return first[shared], second[shared]


def _change(pairs: list[tuple[_Ends, _Ends]]) -> float:
    if any(before.head.dtype.kind != "f" for before, _ in pairs):
        return float(np.mean([not _same_ids(*pair) for pair in pairs]))
    gap = max(min(map(_gap, *pair)) for pair in pairs)
    values = np.abs(np.concatenate([end.reshape(-1) for before, _ in pairs for end in before]))
    return gap / (float(values[values < 1e8].max(initial=0)) or 1.0)  # larger ones are masks


def _gap(first: NDArray[Any], second: NDArray[Any]) -> float:
    first, second = _overlap(first, second)
    differ = (first != second) & ~(np.isnan(first) & np.isnan(second))
    return float(np.nan_to_num(np.abs(first[differ] - second[differ]), nan=np.inf).max(initial=0))


def _same_ids(before: _Ends, after: _Ends) -> bool:
    if any(np.array_equal(*_overlap(*ends)) for ends in zip(before, after, strict=True)):
        return True
    # Generated ids may be padded on both sides.
    first, second = before.head.reshape(-1), after.head.reshape(-1)
    pads = {*first[:1].tolist(), *second[:1].tolist()}
    return any(np.array_equal(first[first != pad], second[second != pad]) for pad in pads)
