"""What cannot be pickled, among the things that go to a child only because they are global.

The child takes such a thing from an import of its own. So that nothing is stale, that is the lock
or the file alone, and never the settings or the model that hold it.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from evalkit.base.errors import InputError
from evalkit.workers import patched

Place = tuple[Any, ...]  # a module's name and the keys from there; or "" and a patch's name

_HOLDERS = (dict, list, tuple, SimpleNamespace, argparse.Namespace)


class Stuck:
    def __init__(self) -> None:
        self.places: dict[int, Place] = {}  # by identity
        self.has_a_model = False  # or another callable with state, for which no import stands in
        self._seen: dict[int, Any] = {}

    def add_globals(self, modules: Iterable[ModuleType], can_go: Callable[[Any], bool]) -> None:
        for module in modules:
            if module.__name__ != "__main__":  # which no child imports
                self._search(module, (module.__name__,), can_go)

    def add_patches(self, patches: Iterable[Any], can_go: Callable[[Any], bool]) -> None:
        """Validation may well never use them."""
        for it in patches:
            if not can_go(it):
                is_module = isinstance(it, ModuleType)
                self.places[id(it)] = (it.__name__,) if is_module else ("", it.__qualname__)

    def _search(self, owner: Any, place: Place, can_go: Callable[[Any], bool]) -> None:
        for key, value in list(_members(owner).items()):
            is_code = isinstance(value, ModuleType | FunctionType) or str(key).startswith("__")
            if is_code or id(value) in self._seen or not isinstance(key, str | int):
                continue
            self._seen[id(value)] = value
            if isinstance(value, type):
                if _is_users(value):
                    self._search(value, (*place, key), can_go)
            elif hasattr(type(value), "__get__") or can_go(value):
                continue
            elif callable(value):
                self.has_a_model = True
            elif isinstance(value, _HOLDERS) or _is_users(type(value)):
                self._search(value, (*place, key), can_go)
            else:
                self.places[id(value)] = (*place, key)


def found_at(place: Place) -> Any:
    """In the child."""
    name, *keys = place
    if not name:
        return _refusing(keys[0])
    found = importlib.import_module(name)
    for key in keys:
        if key not in (members := _members(found)):
            raise InputError(
                f"{'.'.join(map(str, place))} cannot be sent to another process, and importing "
                f"{name} does not make it. Make that object where it is used."
            )
        found = members[key]
    return found


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{name}, which was put into a library, uses an object that cannot be sent to another "
            "process, such as an open file. Make that object where it is used."
        )

    return refuse


def _members(owner: Any) -> Any:
    if isinstance(owner, list | tuple):
        return dict(enumerate(owner))
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})


def _is_users(kind: type) -> bool:
    return patched.is_users(sys.modules.get(kind.__module__))
