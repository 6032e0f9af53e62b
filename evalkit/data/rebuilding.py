"""A copy of a DataLoader that gives the same samples in other batches, or has other workers."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import rewrapped, unwrap
from evalkit.base.random_state import fixed_seed
from evalkit.base.torch_private import loader_copy
from evalkit.changes.settings import Settings
from evalkit.data.accelerate import unprepared
from evalkit.data.indexed import without_repeating
from evalkit.data.loaders import double_of
from evalkit.distributed.sharding import Shard, shard
from evalkit.timing.phases import Phase

SORTING = Phase("data", "sorting")


def with_loader(batches: Any, change: Callable[[Any], Any], on_ranks: bool = False) -> Any:
    """`batches`, with `change` made to the loader inside its wrappers."""
    inner, wrappers = unwrap(batches)
    if isinstance(inner, Shard):
        changed = shard(with_loader(inner.source, change, True), presharded=inner.presharded)
        return rewrapped(wrappers, changed)
    loader, _, was_split = unprepared(without_repeating(inner))
    if was_split and not on_ranks:
        raise InputError(
            "accelerate has split this loader among its processes, so it cannot be rebuilt. Pass "
            "the loader as it was before prepare(), or pass distributed=True to evaluate()."
        )
    return rewrapped(wrappers, change(loader))


def rebuilt(batches: Any, settings: Settings, on_ranks: bool) -> Any:
    if (settings.batch_size, settings.sort_by, settings.loader_workers) == (None, None, None):
        return batches
    return with_loader(batches, functools.partial(_rebuilt, settings), on_ranks)


def _rebuilt(settings: Settings, loader: Any) -> DataLoader[Any]:
    for name in ("batch_size", "sort_by", "loader_workers"):
        if getattr(settings, name) is not None and (reason := why_not(name, loader)):
            raise InputError(f"{name} cannot be changed. {reason}")
    # The copy lasts for one pass, and so must its workers.
    changes: dict[str, Any] = {"persistent_workers": False}
    if settings.batch_size or settings.sort_by:
        size = changes["batch_size"] = settings.batch_size or batch_size_of(loader)
        if size is None:
            raise InputError("This loader's batches have no one size. Set batch_size too.")
        if isinstance(loader.dataset, IterableDataset):
            changes["batch_sampler"] = BatchSampler(loader.sampler, size, False)
        else:
            original, dataset = loader.batch_sampler, loader.dataset
            changes["batch_sampler"] = Rebatched(original, size, dataset, settings.sort_by)
    if (workers := settings.loader_workers) == 0:
        changes |= {"num_workers": 0, "prefetch_factor": None, "timeout": 0}
    elif workers:
        changes |= {"num_workers": workers, "prefetch_factor": loader.prefetch_factor or 2}
    return loader_copy(loader, **changes)


def why_not(name: str, loader: Any) -> str:
    """Why that setting cannot be changed, and what to do. Nothing, if it can."""
    if not isinstance(loader, DataLoader):
        return (
            f"The batches come from a {type(loader).__name__}, and only a DataLoader can be "
            "rebuilt. Pass DataLoader(dataset, batch_size, collate_fn=...)."
        )
    if name != "loader_workers" and loader.batch_sampler is None:
        return "This loader has batch_size=None, so its dataset makes the batches. Change it there."
    if not isinstance(loader.dataset, IterableDataset):
        return ""
    stream = "This loader reads an IterableDataset"
    if name == "batch_size" and not loader.drop_last:
        return ""
    return {
        "sort_by": f"{stream}, which has one order. Use a dataset with __getitem__.",
        "loader_workers": f"{stream}, which each worker might repeat. Set num_workers yourself.",
        "batch_size": f"{stream} with drop_last=True, so it would drop other samples. "
        "Set drop_last=False.",
    }[name]


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[at : at + size] for at in range(0, len(items), size)]


class Rebatched:
    """A batch sampler. It has the original's `sampler` and `drop_last`, which ranks look at."""

    def __init__(
        self, original: Any, size: int, dataset: Any, key: Callable[[Any], Any] | None
    ) -> None:
        self._original, self.batch_size, self._dataset, self._key = original, size, dataset, key

    @property
    def drop_last(self) -> bool:
        return getattr(self._original, "drop_last", False)

    @property
    def sampler(self) -> Iterable[Any]:
        return self._original.sampler

    @sampler.setter
    def sampler(self, sampler: Iterable[Any]) -> None:
        self._original = copy.copy(self._original)
        self._original.sampler = sampler

    def __iter__(self) -> Iterator[list[Any]]:
        indices = [index for batch in self._original for index in batch]
        if (key := self._key) is not None:
            with SORTING:
                indices.sort(key=lambda index: key(self._dataset[index]), reverse=True)
        yield from chunks(indices, self.batch_size)

    def __len__(self) -> int:
        original = double_of(self._original)
        if type(original) is BatchSampler:
            sampler: Any = original.sampler
            samples = min(len(sampler), len(original) * original.batch_size)
        else:
            with fixed_seed():
                samples = sum(map(len, original))
        return -(-samples // self.batch_size)
