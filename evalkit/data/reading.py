"""Reads a dataset where its loader would.

A dataset often opens its files on first use, once in each worker. If this process read it first,
the workers would inherit one open file, and garble each other's reads.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from evalkit.data.plans import chunks

_AT_ONCE = 64  # samples for a worker


def of_each(function: Callable[[Any], Any], indices: Sequence[Any], source: Any) -> Iterator[Any]:
    """`function(sample)` for each index. `source` is a DataLoader, or the samples themselves."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if not getattr(source, "num_workers", 0):
        return (function(dataset[it]) for it in indices)

    def of_some(dataset: Any, some: list[Any]) -> list[Any]:
        return [function(dataset[it]) for it in some]

    size = min(_AT_ONCE, 1 + len(indices) // _AT_ONCE)
    found = in_workers(of_some, chunks(indices, size), dataset, source, source.num_workers)
    return (it for some in found for it in some)


def in_workers(
    read: Callable[[Any, Any], Any], items: Sequence[Any], dataset: Any, like: Any, workers: int
) -> Iterator[Any]:
    """`read(dataset, item)` for each item, in workers that start as those of the loader `like`."""
    yield from DataLoader(
        _Reader(read, dataset),
        batch_size=None,
        sampler=items,
        collate_fn=_as_it_is,
        num_workers=workers,
        prefetch_factor=1,
        worker_init_fn=functools.partial(_start_worker, like.worker_init_fn),
        multiprocessing_context=like.multiprocessing_context,
        generator=torch.Generator().manual_seed(0),
    )


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any, Any], Any], dataset: Any) -> None:
        self._read, self.dataset = read, dataset

    def __getitem__(self, item: Any) -> Any:
        return self._read(self.dataset, item)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a spawned worker, as the function may be a lambda."""
        return _unpickled, (cloudpickle.dumps(self._read), self.dataset)


def _unpickled(read: bytes, dataset: Any) -> _Reader:
    return _Reader(cloudpickle.loads(read), dataset)


def _as_it_is(value: Any) -> Any:
    return value


def _start_worker(own: Callable[[int], None] | None, worker: int) -> None:
    """The user's code looks for their own dataset in the worker's info."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if own is not None:
        own(worker)
