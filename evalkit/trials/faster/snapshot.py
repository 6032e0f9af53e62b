"""All that a model or a dataset can reach, to tell whether any of it has changed."""

import copy
import enum
import itertools
import os
import pickle
import random
from collections.abc import Iterable, Iterator
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from evalkit.base.torch_private import bare_view, tables_of, version_of
from evalkit.batches.fingerprints import digest
from evalkit.batches.packing import is_plain
from evalkit.changes.caches import used_by_forward
from evalkit.changes.places import Entries, Place
from evalkit.changes.reach import is_a_generator, reachable
from evalkit.trials.effects import state_of_hooks

_VALUES = (Number, str, bytes, np.generic, os.PathLike, enum.Enum, range, slice, type(None))
_OF_ANY_MODULE = frozenset(vars(Module()))
_SMALL = 1024  # elements. Counters and running statistics are no larger.


class Snapshot:
    def __init__(self, things: list[Any], loose: Iterable[Any] = ()) -> None:
        self._loose = list(loose)
        self._places = [it for it in things if issubclass(type(it), Place)]
        self._generators = [it for it in things if is_a_generator(it)]
        tensors = (it for it in things if issubclass(type(it), torch.Tensor))
        self._tensors = [it for it in tensors if not torch.nn.parameter.is_lazy(it)]
        self._arrays = [it for it in things if type(it) is np.ndarray and not it.dtype.hasobject]
        tuples = (tuple.__iter__(it) for it in things if issubclass(type(it), tuple))
        self.values = [it for each in (*(it.before for it in self._places), *tuples) for it in each]
        self._marks = self._read_marks()
        # The same for a later snapshot, if nothing but the content of arrays has changed.
        self.signature = digest([ascii(list(map(_mark_of, self.values)))])

    @classmethod
    def of_a_model(cls, model: Module, method: str) -> "Snapshot":
        seen: dict[int, Any] = {}
        found = list(used_by_forward(model, seen, method))
        for root in (vars(model).get("forward"), *state_of_hooks(model)):
            found += reachable(root, seen, only_caches=True)
        tables = [vars(model), *(table for it in model.modules() for table in tables_of(it))]
        weights = (it for it in (*model.parameters(), *model.buffers()) if id(it) not in seen)
        own = (it for name, it in vars(model).items() if name not in _OF_ANY_MODULE)
        loose = (it for it in own if id(it) not in seen and not isinstance(it, _VALUES))
        return cls([*(it.thing for it in found), *map(Entries, tables), *weights], loose)

    def widened(self) -> "Snapshot":
        """With the attributes that `forward` does not name, as they are now.

        A helper may use those. But most are the loop's own records, which change between calls.
        """
        near = (itertools.islice(reachable(it, {}, only_caches=True), 5) for it in self._loose)
        more, both = Snapshot([it.thing for each in near for it in each]), copy.copy(self)
        both._places, both._tensors = self._places + more._places, self._tensors + more._tensors
        both._arrays, both._generators = (
            self._arrays + more._arrays,
            self._generators + more._generators,
        )
        both.signature, both._marks = self.signature + more.signature, both._read_marks()
        return both

    def _read_marks(self) -> list[Any]:
        """They move with every write to a tensor, but for one through `.data` or NumPy."""
        return [*map(version_of, self._tensors), *map(_state_of, self._generators)]

    def has_changed(self) -> bool:
        return any(it.has_changed() for it in self._places) or self._read_marks() != self._marks

    def contents(self) -> bytes:
        """This reads every weight."""
        views = (it if (view := bare_view(it)) is None else view for it in self._tensors)
        return digest([*views, *self._arrays, pickle.dumps([*map(_state_of, self._generators)])])

    def small_tensors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each with a copy, for `undo`."""
        own = (it for it in self._tensors if type(it) is torch.Tensor and is_plain(it))
        return [(it, it.clone()) for it in own if it.numel() <= _SMALL]

    def undo(self, small_tensors: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
        """Whether that was all that had changed."""
        for place in self._places:
            place.restore()
        for tensor, values in small_tensors:
            tensor.data.copy_(values)
        mended = {id(tensor) for tensor, _ in small_tensors}
        marks = zip(
            [*self._tensors, *self._generators], self._marks, self._read_marks(), strict=True
        )
        return all(before == now or id(it) in mended for it, before, now in marks)

    def storages(self) -> set[int]:
        return set(storages_of([*self._tensors, *self._arrays]))


def storages_of(arrays: Iterable[Any]) -> Iterator[int]:
    for array in arrays:
        while isinstance(array, np.ndarray) and array.base is not None:
            array = array.base
        view = bare_view(array) if isinstance(array, torch.Tensor) else None
        if view is None or view.numel():
            yield id(array) if view is None else view.untyped_storage().data_ptr()


def _mark_of(value: Any) -> object:
    """An id can pass to a new object, so whatever has a plain value goes by that."""
    if issubclass(type(value), _VALUES):
        return value
    return id(value.__code__) if type(value) is FunctionType else id(value)


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)
