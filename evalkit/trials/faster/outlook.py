"""What a running function may go on to use. The search runs none of the program's code."""

import gc
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from evalkit.base.libraries import is_installed, within
from evalkit.changes.reach import names_in

_MOST_OPENED = 1000  # objects, nearest first
_MOST_ITEMS = 200  # a longer collection is data
_COLLECTIONS = (dict, list, tuple, set)


def reached(code: CodeType, space: Mapping[str, Any], variables: list[Any]) -> Iterator[Any]:
    """The user's code that it leads to, itself first, and the classes of what it meets.

    Modules and classes lead on only by the names in that code. Objects lead to all that they hold.
    """
    names, tables = {"__call__"}, list[Mapping[str, Any]]()
    left, seen, opened = deque(variables), dict[int, Any](), 0

    def read(code: CodeType, space: Mapping[str, Any]) -> CodeType:
        own = dict.fromkeys(names_in(code))
        left.extend(map(space.get, own))
        left.extend(table[it] for it in own if it not in names for table in tables if it in table)
        names.update(own)
        return code

    def look_into(table: Mapping[str, Any]) -> None:
        tables.append(table)
        left.extend(table[it] for it in sorted(names & table.keys()))

    yield read(code, space)
    while left:
        if id(thing := left.popleft()) in seen or not gc.is_tracked(thing):
            continue
        seen[id(thing)], kind = thing, type(thing)
        if issubclass(kind, type):
            yield thing
            look_into(vars(thing))
            left.extend(thing.__mro__)
        elif issubclass(kind, ModuleType):
            look_into(object.__getattribute__(thing, "__dict__"))
        elif kind is FunctionType:
            left.extend(it for cell in thing.__closure__ or () for it in gc.get_referents(cell))
            if _is_the_users(thing):
                yield read(thing.__code__, thing.__globals__)
        elif not (kind is FrameType or within(str(kind.__module__), ("evalkit",))):
            left.append(kind)
            if opened < _MOST_OPENED and 0 < _length_of(thing) <= _MOST_ITEMS:
                opened += 1
                left.extend(gc.get_referents(thing))


def _is_the_users(function: FunctionType) -> bool:
    is_ours = within(str(function.__globals__.get("__name__")), ("evalkit",))
    return not (is_ours or is_installed(function.__code__.co_filename))


def _length_of(thing: Any) -> int:
    lengths = (it.__len__(thing) for it in _COLLECTIONS if issubclass(type(thing), it))
    return next(lengths, 1)
