"""Finds the files of a folder, so that adding a rule, a strategy or an instrument takes one."""

import functools
import importlib
import inspect
import pkgutil
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def modules_in(package: str) -> list[ModuleType]:
    """Imported, in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(name) for name in sorted(module.name for module in found)]


def subclasses_in(package: str, base: type[T]) -> list[type[T]]:
    """The concrete subclasses of `base` that the package's files define."""
    return [
        kind
        for module in modules_in(package)
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__
        if issubclass(kind, base) and not inspect.isabstract(kind)
    ]
