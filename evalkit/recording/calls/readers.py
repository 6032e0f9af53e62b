"""Finds the user's function that reads a file, if a cache could stand in for it."""

import dis
import functools
import inspect
import os
import re
from collections.abc import Hashable
from pathlib import PosixPath, WindowsPath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import NamedTuple

_PATHS = (str, PosixPath, WindowsPath)
_PLAIN = (*_PATHS, bytes, int, float, bool, type(None))
_CONSTANTS = (*_PLAIN, tuple, frozenset, re.Pattern, ModuleType, BuiltinFunctionType)
_VARIES = re.compile("rand|shuffle|choice|sample|augment|^(time|now|environ|getenv)$", re.I)
_NOT_SIMPLE = (
    inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
)


class Read(NamedTuple):
    reader: str  # the module in which its caller looks it up, and its name
    arguments: Hashable


def read_by(frame: FrameType, path: str) -> Read | None:
    """If `frame` was called by name, with `path` and other plain values, and needs no more."""
    code, caller = frame.f_code, frame.f_back
    name = code.co_name
    if caller is None or code.co_qualname != name or code.co_flags & _NOT_SIMPLE:
        return None
    home = caller.f_globals if name in caller.f_globals else frame.f_globals
    function, module = home.get(name), home.get("__name__", "")
    if type(function) is not FunctionType or function.__code__ is not code:
        return None
    if name not in caller.f_code.co_names or not all(map(str.isidentifier, module.split("."))):
        return None
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    arguments = tuple(frame.f_locals.get(it, ...) for it in names)
    if not all(type(it) in _PLAIN for it in arguments):
        return None
    files = [it for it in arguments if type(it) in _PATHS and os.path.exists(it)]
    if [os.path.abspath(it) for it in files] != [path] or not _stands_alone(function, set()):
        return None
    return Read(f"{module}.{name}", arguments)


def _stands_alone(function: FunctionType, seen: set[CodeType]) -> bool:
    """Neither it nor its module's helpers draw random numbers, or use a global that can change."""
    if function.__code__ in seen:
        return True
    seen.add(function.__code__)
    if (names := _globals_read_by(function.__code__)) is None:
        return False
    for value in map(function.__globals__.get, names):
        if type(value) is FunctionType:
            if value.__globals__ is function.__globals__ and not _stands_alone(value, seen):
                return False
        elif not issubclass(type(value), (*_CONSTANTS, type)):
            return False
    return True


@functools.lru_cache(maxsize=256)  # it is asked at every `open`
def _globals_read_by(outermost: CodeType) -> frozenset[str] | None:
    """None if it sets a global, or uses something whose value varies."""
    codes, names = [outermost], set[str]()
    for code in codes:
        codes += [it for it in code.co_consts if type(it) is CodeType]
        steps = list(dis.get_instructions(code))
        sets_a_global = any(it.opname == "STORE_GLOBAL" for it in steps)
        if sets_a_global or any(map(_VARIES.search, code.co_names)):
            return None
        names.update(it.argval for it in steps if it.opname == "LOAD_GLOBAL")
    return frozenset(names)
