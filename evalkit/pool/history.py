"""What a copy of a metric remembers, carried over to a newer copy of the user's metric.

Two sides change a metric between epochs. The user trains its weights or sets its threshold, on
their own object. The copy that did the scoring keeps a best score or a count. A three-way merge
gives both, attribute by attribute and item by item. If both changed a value, the user's stands.

    taken = outline(copy)                   # of a new copy, before it is used
    ...                                     # the copy is reset, updated and computed
    newer = clone(users_metric)             # or as it arrives from another process
    history, taken = changes(taken, copy), outline(newer)
    copy = with_history(newer, history)
    copy.reset()

Functions and classes are always the newer copy's, with their closures and globals.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from evalkit.batches.fingerprints import checksum
from evalkit.batches.packing import Packer, is_array

Path: TypeAlias = tuple[tuple[Any, Any], ...]  # each holder's kind, and the key in it

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_READ_ONLY = (tuple, MethodType, BuiltinMethodType, functools.partial)


class Outline(NamedTuple):
    """What a value was, without a copy of its arrays. Equal values have equal outlines anywhere."""

    kind: Any
    parts: dict[Any, Any] | None = None  # None for a value that only changes as a whole


class _Attribute(NamedTuple):
    name: str


class Change(NamedTuple):
    path: Path
    before: Any  # an outline
    value: Any


History: TypeAlias = list[Change]
_ABSENT = Outline("absent")


def outline(value: Any) -> Any:
    return _Reader().outline(value)


def changes(taken: Outline, used: Any) -> History:
    """What has become of a copy since its outline was taken. The values are not copied."""
    return [change for change in _Reader().changes(taken, used, ()) if change.path]


def with_history(metric: Any, history: History, *, overrule: bool = False) -> Any:
    """Make each change in `metric` where it is as it was before, or with `overrule` anywhere."""
    reader = _Reader()
    due = [(reader.holder(metric, change, overrule), change) for change in history]
    for holder, change in due:
        if holder is not None:
            _put(holder, change.path[-1][1], change.value)
    return metric


def attribute_of(holder: type, name: str) -> Path:
    return (((holder.__qualname__, None), _Attribute(name)),)


def to_inside(history: History, path: Path) -> History:
    """A metric's history, as that of a wrapper which has the metric at `path`."""
    return [it._replace(path=path + it.path) for it in history]


def from_inside(history: History, path: Path) -> History:
    end = len(path)
    return [it._replace(path=it.path[end:]) for it in history if it.path[:end] == path]


def overlap(first: Iterable[Path], second: Iterable[Path]) -> bool:
    """Whether two of the paths lead to one value, or one of them into the other's value."""
    ours, theirs = set(first), set(second)
    pairs = (ours, theirs), (theirs, ours)
    return any(it[:end] in b for a, b in pairs for it in a for end in range(1, len(it) + 1))


class _Reader:
    """Reads values that do not change meanwhile, each of them once."""

    def __init__(self) -> None:
        # By id, each with its value, which keeps the id from being used again.
        self._outlines: dict[int, tuple[Any, Outline]] = {}
        self._parts: dict[int, tuple[Any, dict[Any, Any] | None]] = {}
        self._entered: set[int] = set()

    def parts(self, value: Any) -> dict[Any, Any] | None:
        if id(value) not in self._parts:
            self._parts[id(value)] = value, _parts_of(value)
        return self._parts[id(value)][1]

    def outline(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value if value == value else Outline("nan")
        if value is _ABSENT:
            return value
        if id(value) not in self._outlines:
            self._outlines[id(value)] = value, Outline("circle")
            self._outlines[id(value)] = value, self._new_outline(value)
        return self._outlines[id(value)][1]

    def _new_outline(self, value: Any) -> Outline:
        if (parts := self.parts(value)) is not None and _are_atoms(parts):
            return Outline(_kind(value), parts)
        if parts is not None:
            return Outline(_kind(value), {key: self.outline(part) for key, part in parts.items()})
        if is_array(value) and not getattr(value.dtype, "hasobject", False):
            return Outline(checksum(value))
        if isinstance(value, set | frozenset):  # whose order differs from copy to copy
            return Outline((_kind(value), sorted(ascii(self.outline(it)) for it in value)))
        if isinstance(value, dict):
            return Outline((_kind(value), self.outline(list(value.items()))))
        if (recipe := _recipe(value)) is None:
            return Outline((_kind(value), getattr(value, "__qualname__", None)))
        contents = [list(it) if isinstance(it, Iterator) else it for it in recipe[1:5]]
        return Outline((_kind(value), self.outline(contents)))

    def changes(self, before: Any, value: Any, path: Path) -> Iterator[Change]:
        is_outline = type(before) is Outline
        if id(value) in self._entered or (is_outline and before.kind == "circle"):
            return
        had_parts = is_outline and before.parts is not None
        if had_parts and before.kind == _kind(value) and (parts := self.parts(value)) is not None:
            if _are_atoms(parts) and parts == before.parts:
                return
            self._entered.add(id(value))
            found: History = []
            for key in before.parts | parts:
                was, part = before.parts.get(key, _ABSENT), parts.get(key, _ABSENT)
                found += self.changes(was, part, (*path, (before.kind, key)))
            self._entered.remove(id(value))
            if isinstance(value, _READ_ONLY) and any(len(it.path) == len(path) + 1 for it in found):
                found = [Change(path, before, value)]
            yield from found
        # What an epoch has piled up is new or longer than it was, and so is never read.
        elif had_parts or self.parts(value) is not None or before != self.outline(value):
            yield Change(path, before, value)

    def holder(self, value: Any, change: Change, overrule: bool) -> Any:
        """What the change is to be made in, or None if the user has changed that value too."""
        holder = None
        for kind, key in change.path:
            if _kind(value) != kind or (parts := self.parts(value)) is None:
                return None
            holder, value = value, parts.get(key, _ABSENT)
        return holder if overrule or not any(self.changes(change.before, value, ())) else None


def _are_atoms(parts: dict[Any, Any]) -> bool:
    """Whether they are their own outlines. This takes a large table a fraction of the time."""
    values = parts.values()
    return _ATOMS.issuperset(map(type, values)) and all(map(operator.eq, values, values))


def _kind(value: Any) -> tuple[str, int | None]:
    return type(value).__qualname__, len(value) if isinstance(value, list | tuple) else None


def _recipe(value: Any) -> tuple[Any, ...] | None:
    """How pickle would rebuild it. None for what all copies share, such as a function or a file."""
    packer = Packer()
    recipe = packer.reducer_override(value)
    return None if packer.leaves else recipe


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """The items and attributes that can change one by one, if those are all there is to it."""
    if type(value) in _ATOMS or value is _ABSENT or isinstance(value, torch.Tensor | np.ndarray):
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        is_plain = _ATOMS.issuperset(map(type, value)) or all(map(_is_plain_key, value))
        return dict(value) | _attributes(value) if is_plain else None
    if isinstance(value, MethodType | BuiltinMethodType):
        return {0: value.__name__, 1: value.__self__}
    if isinstance(value, functools.partial):
        return {0: value.func, 1: value.args, 2: value.keywords}
    if (recipe := _recipe(value)) is None:
        return None
    arguments, state, *items = (*recipe[1:5], None)
    new: Any = type(value).__new__
    is_built_in = new is not object.__new__  # and so holds more than attributes
    if is_built_in and (any(it is not type(value) for it in arguments) or any(items)):
        return None
    if is_built_in and not (hasattr(value, "__dict__") and isinstance(state, dict | None)):
        return None
    return _attributes(value)


def _attributes(value: Any) -> dict[Any, Any]:
    state: Any = object.__getstate__(value)  # whatever its own class would leave out
    named = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    return {_Attribute(name): it for name, it in named.items()}


def _is_plain_key(key: Any) -> bool:
    """Whether a copy of it finds the same item."""
    if isinstance(key, tuple):
        return all(map(_is_plain_key, key))
    return isinstance(key, str | bytes | int | float | np.generic | None)


def _put(holder: Any, key: Any, value: Any) -> None:
    is_gone = type(value) is Outline
    if type(key) is _Attribute:
        if hasattr(getattr(type(holder), key.name, None), "__objclass__"):  # a slot
            if is_gone:
                object.__delattr__(holder, key.name)
            else:
                object.__setattr__(holder, key.name, value)
            return
        holder, key = vars(holder), key.name
    old = holder.get(key) if isinstance(holder, dict) else holder[key]
    if is_gone:
        holder.pop(key, None)
    elif type(old) is list and type(value) is list:
        old[:] = value  # in place, as a closure may hold it too
    else:
        holder[key] = value
