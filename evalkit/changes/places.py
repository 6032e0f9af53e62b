"""The kinds of place that hold Python objects. Each can restore what it held."""

import contextlib
import itertools
import operator
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

Contents = tuple[Any, ...]
_MISSING = object()


class Place(ABC):
    __slots__ = ("before", "holder")

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.before = self.read()

    @abstractmethod
    def read(self) -> Contents: ...

    @abstractmethod
    def write(self) -> None:
        """Put `before` back."""

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.before) or any(map(operator.is_not, now, self.before))

    def restore(self) -> None:
        if self.has_changed():
            self.write()

    def by_key(self, contents: Contents) -> dict[Any, Any]:
        return dict(enumerate(contents))

    def contents_of(self, values: dict[Any, Any]) -> Contents:
        return tuple(values.values())

    def newcomers(self) -> Iterator[Any]:
        known = set(map(id, self.before))
        return (it for it in self.read() if id(it) not in known)


class _Pairs(Place):
    """Its contents are keys and values in turn."""

    __slots__ = ()

    def by_key(self, contents: Contents) -> dict[Any, Any]:
        return dict(zip(contents[::2], contents[1::2], strict=True))

    def contents_of(self, values: dict[Any, Any]) -> Contents:
        return tuple(itertools.chain.from_iterable(values.items()))


class Entries(_Pairs):
    """Of a dict, without the methods of a subclass."""

    __slots__ = ("_but",)

    def __init__(self, holder: Any, but: Collection[str] = ()) -> None:
        self._but = but
        super().__init__(holder)

    @property
    def _kind(self) -> Any:
        return OrderedDict if isinstance(self.holder, OrderedDict) else dict

    def read(self) -> Contents:
        entries = list(self._kind.items(self.holder))
        if self._but:
            entries = [it for it in entries if it[0] not in self._but]
        return tuple(itertools.chain.from_iterable(entries))

    def write(self) -> None:
        for key in self.read()[::2]:
            self._kind.__delitem__(self.holder, key)
        for key, value in self.by_key(self.before).items():
            self._kind.__setitem__(self.holder, key, value)


class Items(Place):
    """Of a list, a deque, a set or an array of objects."""

    __slots__ = ()

    @property
    def _kind(self) -> Any:
        return next(it for it in (list, deque, set, np.ndarray) if isinstance(self.holder, it))

    def read(self) -> Contents:
        kind = self._kind
        return tuple(self.holder.flat if kind is np.ndarray else kind.__iter__(self.holder))

    def write(self) -> None:
        if (kind := self._kind) is np.ndarray:
            for at, value in zip(np.ndindex(self.holder.shape), self.before, strict=True):
                self.holder[at] = value
        else:
            kind.clear(self.holder)
            (set.update if kind is set else kind.extend)(self.holder, self.before)


class Names(Place):
    """Some of a module's globals."""

    __slots__ = ("_names",)

    def __init__(self, holder: dict[str, Any], names: Collection[str]) -> None:
        self._names = names
        super().__init__(holder)

    def read(self) -> Contents:
        return tuple(self.holder.get(name, _MISSING) for name in self._names)

    def write(self) -> None:
        for name, value in zip(self._names, self.before, strict=True):
            if value is not _MISSING:
                self.holder[name] = value
            elif type(self.holder.get(name)) is not ModuleType:  # it would not be imported again
                self.holder.pop(name, None)


class Cells(Place):
    """Of a closure."""

    __slots__ = ()

    def read(self) -> Contents:
        values = [_MISSING] * len(self.holder)
        for at, cell in enumerate(self.holder):
            with contextlib.suppress(ValueError):
                values[at] = cell.cell_contents
        return tuple(values)

    def write(self) -> None:
        for cell, value in zip(self.holder, self.before, strict=True):
            cell.cell_contents = value
            if value is _MISSING:
                del cell.cell_contents


class Slots(Place):
    """Of an object, with its class, which a lazy module changes."""

    __slots__ = ()

    def _slots(self) -> list[MemberDescriptorType]:
        kinds = (vars(it) for it in type(self.holder).__mro__ if "__slots__" in vars(it))
        return [it for own in kinds for it in own.values() if type(it) is MemberDescriptorType]

    def read(self) -> Contents:
        slots = self._slots()
        values = [_MISSING] * len(slots)
        for at, slot in enumerate(slots):
            with contextlib.suppress(AttributeError):
                values[at] = slot.__get__(self.holder)
        return type(self.holder), *values

    def write(self) -> None:
        kind, *values = self.before
        object.__setattr__(self.holder, "__class__", kind)
        for slot, value in zip(self._slots(), values, strict=True):
            slot.__set__(self.holder, value)
            if value is _MISSING:
                slot.__delete__(self.holder)


class ClassAttributes(_Pairs):
    __slots__ = ()

    def read(self) -> Contents:
        return tuple(itertools.chain.from_iterable(vars(self.holder).items()))

    def write(self) -> None:
        now, before = dict(vars(self.holder)), self.by_key(self.before)
        for name in now.keys() - before.keys():
            type.__delattr__(self.holder, name)
        for name, value in before.items():
            if now.get(name, _MISSING) is not value:
                type.__setattr__(self.holder, name, value)
