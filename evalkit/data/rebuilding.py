"""Finds the loader inside what a user passed, and makes a copy of it that loads another plan."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import Passthrough, Shared, rewrapped, unwrap
from evalkit.base.torch_private import loader_copy, loader_iterator_class
from evalkit.data.accelerate import unprepared
from evalkit.data.loaders import length_of


def loading(loader: Any, plan: Iterable[Any], **attributes: Any) -> Any:
    """A loader like the user's, of its own class, that loads the batches of `plan`.

    The copy has no workers yet, and by default those that it starts last for one pass.
    """
    if not isinstance(loader, DataLoader):
        return Subset(loader, plan)  # type: ignore[arg-type]
    usual = {role_of(loader): plan, "persistent_workers": False, "in_order": True}
    twin = loader_copy(loader, **(usual | attributes))
    if type(twin) is DataLoader:  # Lightning would make it anew from the original's arguments
        for name in [it for it in vars(twin) if it.startswith("__pl_saved_")]:
            del vars(twin)[name]
    return twin


def role_of(loader: DataLoader[Any]) -> str:
    """The attribute that gives the plan."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


class Opened(NamedTuple):
    loader: Any
    wrappers: list[Passthrough[Any]]
    device: torch.device | None  # that accelerate would move the batches to
    presharded: bool


def opened(batches: Any, presharded: bool = False) -> Opened:
    """The source of all the batches, without what wraps it or shares it out among ranks."""
    inner, wrappers = unwrap(batches)
    while isinstance(inner, Shared):
        presharded |= inner.presharded
        inner, more = unwrap(inner.source)
        wrappers[:0] = more
    loader, device, is_whole = unprepared(_without_repeating(inner))
    return Opened(loader, wrappers, device, presharded and not is_whole)


def with_loader(batches: Any, change: Callable[[Any], Any], on_ranks: bool = False) -> Any:
    """`batches`, with `change` made to the loader inside its wrappers."""
    inner, wrappers = unwrap(batches)
    if isinstance(inner, Shared):
        return rewrapped(wrappers, inner.around(with_loader(inner.source, change, True)))
    loader, _, was_split = unprepared(_without_repeating(inner))
    if was_split and not on_ranks:
        raise InputError(
            "accelerate has split this loader among its processes, so it cannot be rebuilt. Pass "
            "the loader as it was before prepare(), or pass distributed=True to evaluate()."
        )
    return rewrapped(wrappers, change(loader))


def _without_repeating(source: Any) -> Any:
    """A plain copy of a loader that keeps one endless iterator running, as timm's and YOLO's do."""
    if not issubclass(type(source), DataLoader) or is_plain_loader(source):
        return source
    inner = getattr(source.batch_sampler, "sampler", None)
    own = vars(loader_copy(source))
    if isinstance(inner, BatchSampler) and any(
        isinstance(it, loader_iterator_class()) for it in own.values()
    ):
        source = object.__new__(DataLoader)
        vars(source).update(own, batch_sampler=inner)
    return source


def is_plain_loader(source: Any) -> bool:
    """Whether it is iterated as torch's own DataLoader is."""
    return isinstance(source, DataLoader) and type(source).__iter__ is DataLoader.__iter__


def follows_its_plan(loader: Any) -> bool:
    """A subclass may make its batches in a way of its own. Then an empty plan still gives some."""
    if not isinstance(loader, DataLoader) or is_plain_loader(loader):
        return True
    try:
        return _has_all_batches(loader) and not list(itertools.islice(loading(loader, []), 1))
    except Exception:
        return False


def _has_all_batches(loader: DataLoader[Any]) -> bool:
    """A subclass may stop after some number of batches, and larger ones would add samples."""
    has_own_length = type(loader).__len__ is not DataLoader.__len__
    return not has_own_length or length_of(loader) == length_of(getattr(loader, role_of(loader)))


def own_way(loader: Any) -> str:
    return (
        f"This {type(loader).__name__} does not give the batches of its batch_sampler. Choose the "
        "samples with a sampler or a Subset, and have __iter__ go through super().__iter__()."
    )


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def why_no_copy(loader: Any) -> str:
    if isinstance(loader, DataLoader):
        return ""
    return (
        f"The batches come from a {type(loader).__name__}, and only a DataLoader can be rebuilt. "
        "Pass DataLoader(dataset, batch_size, collate_fn=...)."
    )


def why_no_plan(loader: Any) -> str:
    """Why its samples cannot be put into other batches, and what to do. Nothing, if they can."""
    if not isinstance(loader, DataLoader):
        return why_no_copy(loader)
    if loader.batch_sampler is None:
        return "This loader has batch_size=None, so its dataset makes the batches. Change it there."
    if isinstance(loader.dataset, IterableDataset):
        return (
            "This loader reads an IterableDataset, which has one order. Use a dataset with "
            "__getitem__."
        )
    return "" if is_plain_loader(loader) or _has_all_batches(loader) else own_way(loader)
