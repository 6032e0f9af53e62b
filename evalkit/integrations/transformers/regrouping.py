"""Other batches for an evaluation, with the `eval_loss` that Trainer's own batches would give.

That is a mean of the batches' losses, so where a loss is a mean over tokens, it depends on which
samples share a batch.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from evalkit.base.random_state import fixed_seed
from evalkit.base.torch_private import loader_copy
from evalkit.changes.change import Alters
from evalkit.changes.settings import Settings, changes_in, rebuilt, settings_of
from evalkit.data.reading import of_each
from evalkit.data.rebuilding import opened, with_loader
from evalkit.integrations.transformers.loss_shares import Shares

_HOMES = "evalkit_homes"  # in a batch: for each sample, which of Trainer's own batches has it
_PROBES = 4


def regroups(settings: Settings) -> bool:
    return any(it.alters is Alters.BATCHES for it in changes_in(settings))


def without_regrouping(settings: Settings) -> Settings:
    return settings_of([it for it in changes_in(settings) if it.alters is not Alters.BATCHES])


def regrouped(loader: Any, settings: Settings) -> Any:
    """The loader under the settings. Its batches say where their samples are at home."""

    def change(own: DataLoader[Any]) -> DataLoader[Any]:
        other = rebuilt(own, settings, True)
        if isinstance(own.dataset, IterableDataset):
            return loader_copy(other, dataset=_StreamWithHomes(own), collate_fn=_Collate(own))
        return loader_copy(other, dataset=_WithHomes(own), collate_fn=_Collate(own))

    return (
        with_loader(loader, change, True) if regroups(settings) else rebuilt(loader, settings, True)
    )


def apart_from_homes(batch: Any) -> tuple[Any, list[int] | None]:
    if _HOMES not in batch:
        return batch, None
    batch = copy.copy(batch)
    return batch, batch.pop(_HOMES)


class _WithHomes:
    def __init__(self, own: Any) -> None:
        self._dataset = own.dataset
        with fixed_seed():
            self._homes = {it: at for at, batch in enumerate(own.batch_sampler) for it in batch}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._dataset[index], self._homes[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[Any, int]]:
        if not (fetch := getattr(self._dataset, "__getitems__", None)):
            return [self[index] for index in indices]
        return [(it, self._homes[index]) for it, index in zip(fetch(indices), indices, strict=True)]


class _StreamWithHomes(IterableDataset[Any]):
    def __init__(self, own: Any) -> None:
        self._dataset, self._size = own.dataset, own.batch_size

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """Each worker makes batches of its own."""
        worker = torch.utils.data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return ((it, first + at // self._size * step) for at, it in enumerate(self._dataset))


class _Collate:
    def __init__(self, own: Any) -> None:
        self._collate = own.collate_fn

    def __call__(self, rows: list[tuple[Any, int]]) -> Any:
        batch = self._collate([sample for sample, _ in rows])
        batch[_HOMES] = [home for _, home in rows]
        return batch


def losses_at_home(found: Iterable[tuple[Shares, list[int]]]) -> list[tuple[float, int]]:
    """The loss and the size of each of Trainer's own batches."""
    shares, each = zip(*found, strict=True)
    homes = torch.tensor([*itertools.chain(*each)])
    totals, counts = (homes.bincount(it.double()) for it in _joined(shares))
    losses = zip((totals / counts).tolist(), homes.bincount().tolist(), strict=True)
    return [(loss, size) for loss, size in losses if size]


def shares_in_any_batch(
    loader: Any, shares_of: Callable[[Any], Shares | None], tolerance: float
) -> Shares | None:
    """A few samples' shares of the loss, if those are the same together as each has alone."""
    own = opened(loader).loader
    if isinstance(own.dataset, IterableDataset):
        samples = list(itertools.islice(own.dataset, _PROBES))
    else:
        places = torch.linspace(0, len(own.dataset) - 1, _PROBES).long().unique()
        samples = list(of_each(lambda it: it, places.tolist() if len(own.dataset) else [], own))
    if not samples:
        return Shares(torch.zeros(0), torch.ones(0))
    groups = [samples, *([it] for it in samples)]
    found = [shares_of(own.collate_fn(copy.deepcopy(group))) for group in groups]
    if None in found:
        return None
    together, *alone = (it for it in found if it is not None)
    totals, counts = _joined(alone)
    totals = totals if together.are_own else totals.mean()
    same_counts = torch.allclose(together.counts, counts)
    are_same = same_counts and torch.allclose(together.totals, totals, tolerance, 1e-6)
    return together if are_same else None


def _joined(shares: Sequence[Shares]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([it.totals for it in shares]), torch.cat([it.counts for it in shares])
