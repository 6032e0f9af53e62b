"""What a child would miss by importing a module, as the user has changed it since its import."""

import contextlib
import dis
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from evalkit.base.libraries import PRELOADABLE, is_installed, within

_applied = contextlib.ExitStack()


def is_users(module: object) -> bool:
    file = getattr(module, "__file__", None) or ""
    return file.endswith(".py") and not is_installed(file)


class Patches:
    """The user's functions inside libraries, and the user's modules that code imports late."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._attributes: list[tuple[Any, str, Any]] = []
        self._modules: dict[str, ModuleType] = {}
        self._seen: set[int] = set()
        self.last: list[Any] = []  # the functions and modules that `taken` gave last

    def look_at(self, definition: type | FunctionType) -> None:
        """It goes by name. So look at its bases, at their modules, and at those that they use."""
        for it in getattr(definition, "__mro__", (definition,)):
            module = sys.modules.get(str(it.__module__))
            if module is not None and not _is_own(module.__name__) and not is_users(module):
                self._search([it] if isinstance(it, type) else [])
                if id(module) not in self._seen:
                    self._search([module, *_libraries_in(module)])

    def _search(self, owners: Iterable[Any]) -> None:
        for owner in owners:
            if id(owner) not in self._seen:
                self._seen.add(id(owner))
                members = list(vars(owner).items())
                self._attributes += [(owner, name, it) for name, it in members if _is_patch(it)]

    def look_at_imports(self, code: CodeType) -> None:
        loaded = {it for it in code.co_names if not _is_own(it) and is_users(sys.modules.get(it))}
        for it in dis.get_instructions(code) if loaded else ():
            if it.opname == "IMPORT_NAME" and it.argval in loaded:
                module = sys.modules[it.argval]
                if not hasattr(module, "__path__") and id(module) not in self._seen:  # no package
                    self._seen.add(id(module))
                    self._modules[it.argval] = module

    def taken(self) -> "tuple[int, list[Any], dict[str, ModuleType]] | None":
        """The arguments of `apply`, for what was found since the last call."""
        found = self._process, self._attributes, self._modules
        self.last = [*(it for _, _, it in self._attributes), *self._modules.values()]
        self._attributes, self._modules = [], {}
        return found if any(found[1:]) else None


def apply(process: int, attributes: list[Any], modules: dict[str, ModuleType]) -> None:
    if process != os.getpid():  # or the user's own would be replaced with copies
        for owner, name, value in attributes:
            if name in vars(owner):
                _applied.callback(setattr, owner, name, vars(owner)[name])
            else:
                _applied.callback(delattr, owner, name)
            setattr(owner, name, value)
        sys.modules.update(modules)


def undo() -> None:
    _applied.close()


def _is_own(name: str) -> bool:
    return within(name, ("evalkit", "builtins", "__main__"))


def _libraries_in(module: ModuleType) -> Iterator[ModuleType]:
    """Such as `F`."""
    modules = (it for it in list(vars(module).values()) if type(it) is ModuleType)
    return (it for it in modules if within(it.__name__, PRELOADABLE))


def _is_patch(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    home = str(value.__globals__.get("__name__"))  # `functools.wraps` hides it from `__module__`
    return home == "__main__" or (not _is_own(home) and is_users(sys.modules.get(home)))
