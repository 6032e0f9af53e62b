"""What can be assumed about a source of batches, which is little."""

import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from evalkit.base.random_state import fixed_seed

T = TypeVar("T")

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def length_of(source: Any) -> int | None:
    """What `len` says, or None if it fails. It is a hint: a stream may be longer or shorter.

    Some samplers draw their batches to count them, which must not change the batches to come.
    """
    try:
        with fixed_seed():
            return len(double_of(source) if isinstance(source, DataLoader | Sampler) else source)
    except Exception:  # samplers and streams raise anything from TypeError to RuntimeError
        return None


def double_of(original: Any) -> Any:
    """Of a loader or a sampler. It shares the data, and not what a draw would change."""
    if not hasattr(original, "__dict__") or hasattr(original, "__del__"):
        return original
    double = copy.copy(original)
    for name, value in vars(original).items():
        if name in ("sampler", "batch_sampler"):
            vars(double)[name] = double_of(value)
        elif isinstance(value, _GENERATORS):
            vars(double)[name] = copy.deepcopy(value)
        elif type(value) is list and not type(original).__module__.startswith("torch."):
            vars(double)[name] = value[:]
    return double


class LoaderWrapper(Generic[T]):
    """Stands in for its `source`, whose attributes can be read and set through it.

    Frameworks read `.dataset` and `.sampler`, and keep private attributes on a loader. A subclass
    lists its own attributes in `__slots__`.
    """

    __slots__ = ("__dict__", "__weakref__", "_wrapped")

    def __init__(self, source: Iterable[T]) -> None:
        self._wrapped = source

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError

    def _holder_of(self, name: str) -> Any:
        return self._wrapped

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._holder_of(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name.startswith("__") or hasattr(type(self), name)
        if not ours and hasattr(holder := self._holder_of(name), name):
            setattr(holder, name, value)
        else:
            object.__setattr__(self, name, value)


class Passthrough(LoaderWrapper[T]):
    """A wrapper that gives its source's batches in order, so `shard` can work on that source."""

    __slots__ = ()

    def __iter__(self) -> Iterator[T]:
        return self._iterate_over(self._wrapped)

    def _iterate_over(self, source: Iterable[T]) -> Iterator[T]:
        raise NotImplementedError


def unwrap(source: Any) -> tuple[Any, list[Passthrough[Any]]]:
    """The source inside `prefetch` and `timed.batches`, and those wrappers, innermost first."""
    wrappers: list[Passthrough[Any]] = []
    while isinstance(source, Passthrough):
        wrappers.insert(0, source)
        source = source._wrapped
    return source, wrappers


class _Rewrapped(Passthrough[T]):
    __slots__ = ("_wrappers",)

    def __init__(self, source: Iterable[T], wrappers: list[Passthrough[T]]) -> None:
        super().__init__(source)
        self._wrappers = wrappers

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wrapped, self._wrappers)

    def _iterate_over(self, source: Iterable[T]) -> Iterator[T]:
        return through(self._wrappers, source)


def rewrapped(wrappers: list[Passthrough[T]], source: Iterable[T]) -> Iterable[T]:
    """Another source, inside the wrappers that `unwrap` took off."""
    return _Rewrapped(source, wrappers) if wrappers else source


def through(wrappers: list[Passthrough[T]], batches: Iterable[T]) -> Iterator[T]:
    """`batches`, passed through the wrappers that `unwrap` took off."""
    for wrapper in wrappers:
        batches = wrapper._iterate_over(batches)
    return iter(batches)
