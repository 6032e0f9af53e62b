"""Sources that are read by index: a DataLoader over a map-style dataset, or a list of batches."""

import copy
import operator
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from evalkit.base.errors import EvalkitWarning
from evalkit.batches.fingerprints import fingerprint
from evalkit.data.loaders import double_of, length_of
from evalkit.data.rebuilding import loading, role_of


def indexed(source: Any, *, on_ranks: bool) -> "Indexed | None":
    """None for a stream, which can only be read from its start.

    A plan for the ranks to share is without a DistributedSampler's split. Any other keeps it.
    """
    if isinstance(source, DataLoader):
        is_stream = isinstance(source.dataset, IterableDataset)
        return None if is_stream else IndexedLoader(source, on_ranks)
    is_dataset = hasattr(source, "__getitem__") and not isinstance(source, Iterable)
    if isinstance(source, Sequence) or (is_dataset and isinstance(source, Sized)):
        return None if length_of(source) is None else Indexed(source)
    return None


class Indexed:
    """A list or a dataset whose items are batches.

    A plan has an entry for each batch, which says what to load. A key names a sample of the
    dataset inside any `Subset`s, so that the ranks can compare their plans.
    """

    loader: DataLoader[Any] | None = None

    def __init__(self, dataset: Any) -> None:
        self._outermost = dataset
        self.subsets: list[Any] = []  # the indices of each Subset, outermost first
        while getattr(type(dataset), "__getitem__", None) is data.Subset.__getitem__:
            self.subsets.append(dataset.indices)
            dataset = dataset.dataset
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self._outermost)

    def plan(self) -> list[Any]:
        """The batches of a run in one process."""
        return list(range(len(self)))

    def indices(self, entry: Any) -> list[Any]:
        return [entry]

    def keys(self, entry: Any) -> list[Hashable]:
        return list(map(self.key, self.indices(entry)))

    def key(self, index: Any) -> Hashable:
        if type(index) is not int:
            try:
                index = operator.index(index)
            except TypeError:
                return index if isinstance(index, str) else _Key(index)
        for indices in self.subsets:
            index = int(indices[index])
        return index

    def population(self, plan: list[Any]) -> Iterable[Hashable]:
        """The samples that the plan was drawn from."""
        return (key for entry in plan for key in self.keys(entry))

    def load(self, plan: list[Any]) -> Iterable[Any]:
        return (self._outermost[index] for index in plan)

    def is_split_by_torch(self) -> bool:
        """Whether a DistributedSampler splits the whole dataset, and the plan undoes that."""
        return False

    def warn_of_changes(self) -> None:
        pass


class _Key:
    """An index that is no number or string, such as a tuple. It is compared by value."""

    def __init__(self, index: Any) -> None:
        self.index, self._hash = index, fingerprint(index)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and repr(other.index) == repr(self.index)

    def __repr__(self) -> str:
        return str(self._hash)


def index_of(key: Hashable) -> Any:
    """What the dataset takes for that key."""
    return key.index if isinstance(key, _Key) else key


class IndexedLoader(Indexed):
    loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any], on_ranks: bool) -> None:
        super().__init__(loader.dataset)
        self.loader, self._on_ranks = loader, on_ranks
        self.running: DataLoader[Any] | None = None  # the copy that does the loading
        self._plan: list[Any] = []
        self._role = role_of(loader)

    def _samplers(self) -> tuple[Any, Any]:
        """What gives the plan's entries, and the sampler of single indices in it."""
        outer = getattr(self.loader, self._role)
        return outer, getattr(outer, "sampler", outer)

    def is_split_by_torch(self) -> bool:
        sampler = self._samplers()[1]
        if not (self._on_ranks and isinstance(sampler, DistributedSampler)):
            return False
        return length_of(sampler.dataset) == length_of(self._outermost)

    def _serial_sampler(self) -> Any:
        outer, inner = self._samplers()
        if not self.is_split_by_torch():
            return outer
        everything = range(len(self._outermost))
        if outer is inner:
            return everything
        if type(outer) is BatchSampler:
            return BatchSampler(everything, outer.batch_size, outer.drop_last)
        outer = copy.copy(outer)
        outer.sampler = everything
        return outer

    def __len__(self) -> int:
        return len(double_of(self._serial_sampler()))

    def plan(self) -> list[Any]:
        # A DataLoader draws its workers' seed first, so a shuffle matches the serial one after it.
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.loader.generator)
        sampler = self._serial_sampler()
        return [list(it) if isinstance(it, Iterator) else copy.copy(it) for it in sampler]

    def indices(self, entry: Any) -> list[Any]:
        several = isinstance(entry, list) or getattr(entry, "ndim", 0) == 1
        if several or (self._role == "batch_sampler" and not isinstance(entry, Mapping)):
            return list(entry) if isinstance(entry, Iterable) else [entry]
        return [entry]

    def population(self, plan: list[Any]) -> Iterable[Hashable]:
        """A random sampler may draw other samples on each rank, and still be the same sampler."""
        sampler = self._samplers()[1]
        if isinstance(sampler, data.SubsetRandomSampler):
            return map(self.key, sampler.indices)
        if isinstance(sampler, data.RandomSampler):
            return map(self.key, range(len(sampler.data_source)))
        if isinstance(sampler, data.WeightedRandomSampler):
            return map(self.key, sampler.weights.nonzero()[:, 0].tolist())
        return super().population(plan)

    def load(self, plan: list[Any]) -> Iterable[Any]:
        self._plan[:], persists = plan, self.loader.persistent_workers
        if self.running is None or not persists:
            self.running = loading(self.loader, self._plan, persistent_workers=persists)
        return self.running

    def warn_of_changes(self) -> None:
        if self.is_split_by_torch():
            warn(
                "shard() replaced this loader's DistributedSampler, which repeats or drops samples "
                "to even out the ranks. Every sample is now scored once. To silence this warning, "
                "remove the sampler."
            )
        if getattr(self._samplers()[0], "drop_last", False):
            warn(
                "This loader has drop_last=True, so the samples of a last, short batch are not "
                "scored, as in a serial run. Set drop_last=False to score them all."
            )


def warn(message: str) -> None:
    warnings.warn(message, EvalkitWarning, stacklevel=2)
