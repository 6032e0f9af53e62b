"""Objects that stand in for a source of batches. This imports no torch."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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


class Shared(LoaderWrapper[T]):
    """A wrapper that gives each rank some of its source's batches."""

    __slots__ = ("presharded", "source")

    def __init__(self, source: Iterable[T], presharded: bool) -> None:
        super().__init__(source)
        self.source, self.presharded = source, presharded

    def around(self, source: Iterable[T]) -> "Shared[T]":
        """Another source, shared out in the same way."""
        raise NotImplementedError


def unwrap(source: Any) -> tuple[Any, list[Passthrough[Any]]]:
    """The source inside `prefetch` and `timed.batches`, and those wrappers, innermost first."""
    wrappers: list[Passthrough[Any]] = []
    while isinstance(source, Passthrough):
        wrappers.insert(0, source)
        source = source._wrapped
    return source, wrappers


def is_shared(source: Any) -> bool:
    return isinstance(unwrap(source)[0], Shared)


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
