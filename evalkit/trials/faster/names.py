"""What a function's names say that it does."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from evalkit.base.libraries import is_installed, within
from evalkit.base.system.frames import variables_of
from evalkit.changes.places import Cells
from evalkit.changes.reach import names_in

_VALIDATES = re.compile(r"\b(val|valid|validat\w*|eval|evaluat\w*|test|testing)\b")
_TRAINS = re.compile(r"\b(train|training|fit)\b")
_MAKES_DATA = re.compile(r"\b(pseudo\w*|extract\w*|features|mine|mining|precompute)\b")
_PREDICTS = re.compile(r"\b(predict|labels?)\b")
_OF_TRAINING = frozenset({"backward", "fit", "optim", "zero_grad"})


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub(r"[_\d]|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def validates(code: CodeType) -> bool:
    """Going by its own name, or by its class's."""
    return bool(_VALIDATES.search(_words(code.co_qualname.split("<locals>")[-1])))


def makes_data(code: CodeType) -> bool:
    return bool(_MAKES_DATA.search(_words(code.co_name)))


def predicts(code: CodeType) -> bool:
    """In a program that trains, that may be to make labels."""
    return makes_data(code) or bool(_PREDICTS.search(_words(code.co_name)))


def trains(frame: FrameType) -> bool:
    code = frame.f_code
    is_named = bool(_TRAINS.search(_words(code.co_name))) and not validates(code)
    return not _is_plumbing(frame) and (is_named or "backward" in code.co_names)


def leads_to_training(frame: FrameType) -> bool:
    """Whether it, or code of the user's that it names, trains or hands data to what does."""
    if _is_plumbing(frame):
        return False
    if is_installed((code := frame.f_code).co_filename):
        return trains(frame) or "fit" in code.co_names
    nearby = [] if code.co_name == "<module>" else list(variables_of(frame).values())
    return trains(frame) or _names_training(code, frame.f_globals, nearby, set())


def _is_plumbing(frame: FrameType) -> bool:
    return within(str(frame.f_globals.get("__name__")), ("evalkit", "torch"))


def _names_training(
    code: CodeType, space: dict[str, Any], nearby: list[Any], seen: set[CodeType]
) -> bool:
    names = set(names_in(code))
    if _OF_TRAINING & names or ("train" in names and not validates(code)):  # that restores the mode
        return True
    seen.add(code)
    functions = (it for value in (*map(space.get, names), *nearby) for it in _own(value, names))
    return any(
        _names_training(
            it.__code__, it.__globals__, [*nearby, *Cells(it.__closure__ or ()).before], seen
        )
        for it in functions
        if it.__code__ not in seen
    )


def _own(value: Any, names: set[str]) -> Iterator[Any]:
    """The user's functions that can be reached through it, by those names."""
    kind = value if issubclass(type(value), type) else type(value)  # a proxy's code must not run
    holders = [vars(value)] if type(value) is ModuleType else map(vars, kind.__mro__)
    for member in (value, *(it.get(name) for it in holders for name in (*names, "__call__"))):
        with contextlib.suppress(ValueError):  # its wrappers go round in a circle
            if (
                type(member) is FunctionType
                and type(inner := inspect.unwrap(member)) is FunctionType
            ):
                is_ours = within(str(inner.__module__), ("evalkit",))
                yield from () if is_ours or is_installed(inner.__code__.co_filename) else [inner]
