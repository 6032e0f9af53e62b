"""Checks of arguments and of optional packages."""

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType

from evalkit.base.errors import InputError, UnavailableError


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def duration(name: str, value: object) -> float | None:
    """A number of seconds, or None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a number of seconds, or None, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def missing_extra(package: str, extra: str) -> UnavailableError:
    return UnavailableError(
        f"This needs {package}, which is not installed. "
        f'In your clone of evalkit, run: pip install ".[{extra}]"'
    )


def require(module: str, extra: str = "notebooks") -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module.partition(".")[0], extra) from error
