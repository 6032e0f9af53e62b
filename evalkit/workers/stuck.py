"""What cannot be pickled, among the things that go to a child only because they are global.

The child makes such a thing again. So that nothing is stale, that is the lock or the file alone,
and never the settings or the model that hold it.
"""

import argparse
import functools
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from evalkit.base.errors import InputError
from evalkit.workers import patched

_HOLDERS = (dict, list, tuple, SimpleNamespace, argparse.Namespace)
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Remade:
    """It is unpickled as the result of a call."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._call = make, arguments

    def __reduce__(self) -> Any:
        return self._call


class Stuck:
    def __init__(self) -> None:
        self.has_a_model = False  # or what may be bound to one; no import can stand in
        self.written = ""  # the name of a global file that an import would empty
        self._made: dict[int, Remade] = {}
        self._places: dict[int, tuple[Any, ...]] = {}  # of what only an import can make
        self._seen: dict[int, Any] = {}

    @property
    def remade(self) -> dict[int, Remade]:
        """By the id of what each stands for."""
        return self._made | {key: self._by_import(it) for key, it in self._places.items()}

    def add_globals(self, modules: Iterable[ModuleType], can_go: Callable[[Any], bool]) -> None:
        for module in modules:
            if module.__name__ != "__main__":  # which no child imports
                self._search(module, (module.__name__,), can_go)

    def add_patches(self, patches: Iterable[Any], can_go: Callable[[Any], bool]) -> None:
        """Validation may well never use them."""
        for it in patches:
            if can_go(it):
                continue
            if isinstance(it, ModuleType):
                self._places[id(it)] = (it.__name__,)
            else:
                self._made[id(it)] = Remade(
                    _Refusing,
                    f"{it.__qualname__}, which was put into a library, uses an object that cannot "
                    "be sent to another process. Make that object where it is used.",
                )

    def _search(self, owner: Any, place: tuple[Any, ...], can_go: Callable[[Any], bool]) -> None:
        for key, value in list(_members(owner).items()):
            is_code = isinstance(value, ModuleType | FunctionType) or str(key).startswith("__")
            if is_code or id(value) in self._seen or not isinstance(key, str | int):
                continue
            self._seen[id(value)] = value
            if isinstance(value, type):
                if _is_users(value):
                    self._search(value, (*place, key), can_go)
            elif can_go(value):
                continue
            elif isinstance(value, torch.nn.Module | functools.partial | MethodType):
                self.has_a_model = True
            elif isinstance(value, _HOLDERS) or _is_users(type(value)):
                self._search(value, (*place, key), can_go)
            elif not hasattr(type(value), "__get__"):  # a property is code
                self._add(value, (*place, key))

    def _add(self, value: Any, place: tuple[Any, ...]) -> None:
        mode = str(getattr(value, "mode", "r")) if type(value) in _FILES else "r"
        if type(value) in _LOCKS:
            self._made[id(value)] = Remade(_LOCKS[type(value)])
        elif "r" in mode:
            self._places[id(value)] = place
        elif "a" in mode and isinstance(value.name, str) and not value.closed:
            unbuffered = (0,) if "b" in mode else (1, value.encoding)
            self._made[id(value)] = Remade(open, os.path.abspath(value.name), mode, *unbuffered)
        else:
            if "a" not in mode:
                self.written = _dotted(place)
            self._made[id(value)] = Remade(
                _Refusing,
                f"{_dotted(place)} is a file that two processes would write over. "
                "Open it with mode 'a'.",
            )

    def _by_import(self, place: tuple[Any, ...]) -> Remade:
        if not self.written:
            return Remade(_imported, *place)
        return Remade(
            _Refusing,
            f"{_dotted(place)} cannot be sent to another process, and importing it there would "
            f"empty {self.written}. Open that file with mode 'a'.",
        )


def _imported(*place: Any) -> Any:
    found = importlib.import_module(place[0])
    for key in place[1:]:
        if key not in (members := _members(found)):
            raise InputError(
                f"{_dotted(place)} cannot be sent to another process, and importing {place[0]} "
                "does not make it. Make that object where it is used."
            )
        found = members[key]
    return found


class _Refusing:
    """It raises when it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else InputError(self._reason)


def _dotted(place: tuple[Any, ...]) -> str:
    return ".".join(map(str, place))


def _members(owner: Any) -> Any:
    if isinstance(owner, list | tuple):
        return dict(enumerate(owner))
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})


def _is_users(kind: type) -> bool:
    return patched.is_users(sys.modules.get(kind.__module__))
