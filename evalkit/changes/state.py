"""Puts back the state that running a model, a loader or a metric may change."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch

from evalkit.base.random_state import Draws, may_rewind
from evalkit.base.torch_private import bare_view
from evalkit.batches.fingerprints import checksum
from evalkit.changes.caches import Caches, cleared_if_filled
from evalkit.changes.places import Place
from evalkit.changes.reach import CACHE, is_a_generator, reachable
from evalkit.workers.settings import restoring_switches

Undo = Callable[[], Any]


class SavedState:
    """All that the roots can reach, and the random generators. Leaving the block restores it.

    Arrays are copied while they fit in a quarter of the free memory.
    """

    def __init__(self, *roots: Any) -> None:
        self._room = psutil.virtual_memory().available // 4
        self._storages: set[tuple[Any, int]] = set()
        seen: dict[int, Any] = {}
        found = [it for root in roots for it in reachable(root, seen)]
        self._caches = Caches([it for it in found if it.only_caches])
        own = [it.thing for it in found if not it.only_caches or is_a_generator(it.thing)]
        self.places = [it for it in own if issubclass(type(it), Place)]
        self._undo = [undo for it in own for undo in self._undos(it)]
        self._undo += [Draws().restore] if may_rewind() else []
        self._threads = torch.get_num_threads()
        self._switches = restoring_switches()

    def __enter__(self) -> "SavedState":
        self._switches.__enter__()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._switches.__exit__(None, None, None)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        self.restore()

    def restore(self) -> None:
        self._caches.drop()
        for undo in self._undo:
            undo()

    def _undos(self, thing: Any) -> Iterator[Undo]:
        kind = type(thing)
        if issubclass(kind, Place):
            yield thing.restore
        elif kind is CACHE:
            yield cleared_if_filled(thing)
        elif issubclass(kind, torch.Tensor):
            yield from self._of_a_tensor(thing)
        elif issubclass(kind, np.ndarray):
            is_in_memory = thing.flags.writeable and not isinstance(thing, np.memmap)
            if is_in_memory and not thing.dtype.hasobject and self._fits(thing.nbytes):
                yield functools.partial(_refill, thing, thing.copy())
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            yield functools.partial(thing.setstate, thing.getstate())
        elif issubclass(kind, np.random.RandomState):
            yield functools.partial(thing.set_state, thing.get_state(legacy=False))
        elif issubclass(kind, np.random.Generator | np.random.BitGenerator):
            bits = getattr(thing, "bit_generator", thing)
            yield functools.partial(setattr, bits, "state", bits.state)
            yield from self._undos(bits.seed_seq)
        elif issubclass(kind, np.random.SeedSequence):  # its count of children is read-only
            yield functools.partial(np.random.SeedSequence.__init__, thing, **thing.state)
        elif issubclass(kind, torch.Generator):
            yield functools.partial(thing.set_state, thing.get_state())

    def _fits(self, nbytes: int) -> bool:
        if fits := nbytes <= self._room:
            self._room -= nbytes
        return fits

    def _of_a_tensor(self, tensor: torch.Tensor) -> Iterator[Undo]:
        """By its storage, which its views share."""
        if (view := bare_view(tensor)) is None:
            return
        yield functools.partial(_reseat, tensor, view, tensor.grad if tensor.is_leaf else None)
        storage = view.untyped_storage()
        key = view.device, storage.data_ptr()
        if key not in self._storages and self._fits(storage.nbytes()):
            self._storages.add(key)
            yield functools.partial(_rewrite, view, _bytes_of(view).to("cpu", copy=True))


def _reseat(tensor: torch.Tensor, view: torch.Tensor, grad: torch.Tensor | None) -> None:
    """As after `resize_`, or an assignment to `data`."""
    now = bare_view(tensor)
    if now is None or _layout_of(now) != _layout_of(view):
        tensor.data = view
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _layout_of(view: torch.Tensor) -> tuple[Any, ...]:
    return view.data_ptr(), view.shape, view.stride(), view.dtype


def _bytes_of(view: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())


def _rewrite(view: torch.Tensor, copy: torch.Tensor) -> None:
    """Only what has changed is written, as the rest may be read-only."""
    now = _bytes_of(view)[: len(copy)]
    if not np.array_equal(now.cpu().numpy(), copy.numpy()):
        now.copy_(copy)


def _refill(array: Any, copy: Any) -> None:
    if checksum(array) != checksum(copy):
        array[...] = copy
