"""What a running function may go on to use. The search runs none of the program's code."""

import contextlib
import dis
import gc
import importlib.util
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from evalkit.base.libraries import is_installed, within
from evalkit.changes.reach import names_in

_MOST_OPENED = 1000  # objects, nearest first
_MOST_ITEMS = 200  # a longer collection is data
_COLLECTIONS = (dict, list, tuple, set, deque)


def reached(code: CodeType, space: Mapping[str, Any], variables: list[Any]) -> Iterator[Any]:
    """The user's code that it leads to, itself first, and the classes of what it meets.

    Modules and classes lead on only by the names in that code. Objects lead to all that they hold.
    A module of the user's that has yet to be imported cannot be read, and is given by its name.
    """
    names, tables = {"__call__", "__init__", "forward"}, list[Mapping[str, Any]]()
    left, seen, opened = deque(variables), dict[int, Any](), 0

    def read(code: CodeType, space: Mapping[str, Any]) -> Iterator[Any]:
        yield code
        left.extend(map(space.get, names_in(code)))
        new = [it for it in dict.fromkeys((*names_in(code), *_texts_in(code))) if it not in names]
        left.extend(table[it] for it in new for table in tables if it in table)
        names.update(new)
        for module in _imports_in(code, space.get("__package__") or ""):
            left.append(sys.modules.get(module))
            if module not in sys.modules and _is_the_users_module(module):
                yield module

    def look_into(table: Mapping[str, Any]) -> None:
        tables.append(table)
        left.extend(table[it] for it in sorted(names & table.keys()))

    yield from read(code, space)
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
                left.extend([thing.__defaults__, thing.__kwdefaults__])
                yield from read(thing.__code__, thing.__globals__)
        elif not (kind is FrameType or within(str(kind.__module__), ("evalkit",))):
            left.append(kind)
            if opened < _MOST_OPENED and 0 < _length_of(thing) <= _MOST_ITEMS:
                opened += 1
                left.extend(gc.get_referents(thing))


def _texts_in(constant: Any) -> Iterator[str]:
    """`getattr` may be given one."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for it in constant if isinstance(constant, tuple) else constant.co_consts:
            yield from _texts_in(it)


def _imports_in(code: CodeType, package: str) -> Iterator[str]:
    for inner in code.co_consts:
        yield from _imports_in(inner, package) if isinstance(inner, CodeType) else ()
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    yield importlib.util.resolve_name("." * level.argval + step.argval, package)


def _is_the_users_module(name: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top := name.partition(".")[0])
        is_other = spec is None or top in sys.stdlib_module_names or top == "evalkit"
        return not (is_other or (spec and is_installed(spec.origin or "")))
    return True


def _is_the_users(function: FunctionType) -> bool:
    is_ours = within(str(function.__globals__.get("__name__")), ("evalkit",))
    return not (is_ours or is_installed(function.__code__.co_filename))


def _length_of(thing: Any) -> int:
    lengths = (it.__len__(thing) for it in _COLLECTIONS if issubclass(type(thing), it))
    return next(lengths, 1)
