"""Where in the dataset each sample of a run lies, seen without changing what is loaded."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.base.loader_wrappers import rewrapped, unwrap
from evalkit.data.indexed import Indexed, indexed
from evalkit.data.rebuilding import is_plain_loader, loading, role_of
from evalkit.distributed.sharding import Source, position


class Places:
    """Where that cannot be seen, the samples are numbered in the order of the run."""

    def __init__(self, drawn: list[Any] | None, source: Indexed | None, on_ranks: bool) -> None:
        self._rank, self._ranks = position() if on_ranks else (0, 1)
        self._source, self._is_drawn = source, drawn is not None
        self._entries = deque((drawn or [])[self._rank :: self._ranks])  # of the batches to come
        self._batches = self._samples = 0

    def watched(self, batches: Any) -> Any:
        if self._is_drawn:
            return batches
        if isinstance(batches, Source):
            self._source = batches.indexed
            return batches if batches.indexed is None else _OwnShare(batches, self._entries)
        loader, wrappers = unwrap(batches)
        if not _can_be_copied(loader) or (source := indexed(loader, on_ranks=False)) is None:
            return batches
        self._source, noted = source, _Noted(getattr(loader, role_of(loader)), self._entries)
        return rewrapped(wrappers, loading(loader, noted))

    @property
    def size(self) -> int | None:
        """Of the next batch, if a DataLoader put it together from samples."""
        loader = self._source.loader if self._source is not None else None
        is_known = self._entries and loader is not None and loader.batch_sampler is not None
        return len(self._indices(self._entries[0])) if is_known else None

    def take(self, size: int) -> list[Any]:
        """For the samples of the next batch: an index, or else that of the batch and a row."""
        batch, start = self._batches * self._ranks + self._rank, self._samples
        self._batches, self._samples = self._batches + 1, start + size
        if self._entries:
            indices = self._indices(self._entries.popleft())
            if len(indices) == size:
                return indices
            batch = indices[0] if indices else batch
        elif self._ranks == 1:
            return list(range(start, start + size))
        return [(batch, row) for row in range(size)]

    def _indices(self, entry: Any) -> list[Any]:
        assert self._source is not None
        return [_plain(it) for it in self._source.indices(entry)]


def _plain(index: Any) -> int | str:
    try:
        return index.__index__()
    except (AttributeError, TypeError):
        return repr(index)


def _can_be_copied(loader: Any) -> bool:
    """Running workers have their own random state, and a subclass may keep some on the loader."""
    return is_plain_loader(loader) and not loader.persistent_workers and loader.in_order


class _Noted:
    """A sampler that notes what another gives."""

    def __init__(self, sampler: Any, entries: deque[Any]) -> None:
        self._sampler, self._entries = sampler, entries

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return map(self._noted, self._sampler)  # no generator: the sampler may draw in `iter`

    def _noted(self, entry: Any) -> Any:
        entry = list(entry) if isinstance(entry, Iterator) else entry
        self._entries.append(entry[:] if isinstance(entry, list) else entry)
        return entry


class _OwnShare(Iterable[Any]):
    """What iterating the source gives this rank."""

    def __init__(self, source: Source, entries: deque[Any]) -> None:
        self._source, self._entries = source, entries

    def __iter__(self) -> Iterator[Any]:
        plan = self._source.assign(position()[1]).plan
        self._entries.extend(plan)
        return self._source.load(plan)
