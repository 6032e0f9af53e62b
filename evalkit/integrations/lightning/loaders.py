"""Lightning's validation and test loaders, replaced by ones that give each sample once."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from evalkit.distributed.equal_steps import for_framework
from evalkit.integrations.lightning.classes import CombinedLoader
from evalkit.integrations.lightning.profiling import evaluation_loops


def replace_loaders(trainer: Any, presharded: bool, undo: contextlib.ExitStack) -> None:
    distributed = trainer.world_size > 1
    limits = (trainer.limit_val_batches, trainer.limit_val_batches, trainer.limit_test_batches)
    for loop, limit in zip(evaluation_loops(trainer), limits, strict=True):
        source = loop._data_source  # the only place to come before Lightning's sampler
        if "dataloader" not in vars(source):
            replace = functools.partial(
                for_framework,
                distributed=distributed,
                presharded=presharded,
                sized=isinstance(limit, float) and limit < 1,  # a share needs a length
            )
            source.dataloader = functools.partial(
                _replaced, source.dataloader, replace, distributed
            )
            undo.callback(delattr, source, "dataloader")


def loaders_of(trainer: Any) -> list[list[Any]]:
    """For each `dataloader_idx`, the loaders that its batches come from."""
    combined = trainer._evaluation_loop._combined_loader
    if combined._mode == "sequential":
        return [[loader] for loader in combined.flattened]
    return [combined.flattened]


def _replaced(request: Callable[[], Any], replace: Callable[[Any], Any], distributed: bool) -> Any:
    """What the user gave Lightning, in any nest of loaders, with each loader replaced."""
    given = request()
    is_combined = isinstance(given, CombinedLoader)
    combined = copy.copy(given) if is_combined else CombinedLoader(given, "sequential")
    if distributed and combined._mode not in ("sequential", "min_size"):
        return replace(_Combined(combined))  # a step there depends on each loader's whole length
    loaders = [replace(loader) for loader in combined.flattened]
    if all(new is old for new, old in zip(loaders, combined.flattened, strict=True)):
        return given
    combined.flattened = loaders
    return combined


class _Combined:
    """The batches of a `CombinedLoader`, as one stream."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)

    def __len__(self) -> int:
        return max(map(len, self._combined.flattened))
