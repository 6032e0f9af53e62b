"""The plain values that a running function can see. No code of the program's runs to get them."""

import functools
import inspect
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from evalkit.base.libraries import is_low_level
from evalkit.base.system.frames import variables_of

Path = tuple[str, ...]  # `self.args.plots` and `self.args["plots"]` are ("self", "args", "plots")

OBJECT = object()  # stands for a value that is not plain
_DEEPEST, _MOST_OBJECTS, _MOST_MEMBERS = 4, 300, 400
_SELF = ("self", "cls")
_BUILT_IN = (GetSetDescriptorType, MemberDescriptorType)  # and so no property of the program's
_DTYPE = ("torch", "dtype")


class Value(NamedTuple):
    plain: Any
    holders: tuple[type, ...]  # the class of each object on the way to it


def values_named_in(frame: FrameType) -> dict[Path, Value]:
    """Those that its code, or a method or property that its code uses, may look up."""
    code, roots = frame.f_code, roots_of(frame)
    names = _names_in(code)
    for kind in {type(roots[it]) for it in _SELF if it in roots}:
        used = filter(None, (code_of(kind, it) for it in names))
        names = names.union(*map(_names_in, used))
    wanted = names | {f"_{it}" for it in names}  # where a property keeps its value
    found = _walk(roots, lambda members: wanted.intersection(members))
    return {path: Value(plain(value), holders) for path, value, holders in found}


def near(roots: dict[str, Any], seen: set[int]) -> Iterator[tuple[Path, Any, tuple[type, ...]]]:
    """All within two steps of some variables, but not inside the objects that were `seen`."""
    return _walk(roots, lambda members: members, deepest=3, seen=seen)


def paths_to(things: Mapping[int, str], frame: FrameType) -> dict[str, Path]:
    """The shortest way to each of some objects, which are given by their ids.

    A fix replaces a dataset, which its owner only sees if that is done to an attribute.
    """
    found: dict[str, Path] = {}
    roots = {it: one for it, one in frame.f_globals.copy().items() if id(one) in things}
    for path, value, holders in _walk(roots | roots_of(frame), _public, deepest=2):
        is_code = all(it.isidentifier() and it[0] != "_" for it in path)
        role = things.get(id(value)) if not any(issubclass(it, dict) for it in holders) else None
        if role and is_code and (role != "dataset" or holders):
            found.setdefault(role, path)
    return found


def _public(members: dict[str, Any]) -> list[str]:
    return [it for it in members if not it.startswith("_")]


def roots_of(frame: FrameType) -> dict[str, Any]:
    """A module's own variables are those that it names. A notebook has many more."""
    code, shared = frame.f_code, frame.f_globals
    own = variables_of(frame)
    if not code.co_flags & inspect.CO_OPTIMIZED:
        own = {it: own[it] for it in code.co_names if it in own}
    return {it: shared[it] for it in code.co_names if it in shared} | own


def _walk(
    roots: dict[str, Any], choose: Any, deepest: int = _DEEPEST, seen: set[int] | None = None
) -> Iterator[tuple[Path, Any, tuple[type, ...]]]:
    """Breadth first."""
    todo: deque[tuple[Path, Any, tuple[type, ...]]]
    todo, left = deque(((name,), it, ()) for name, it in roots.items()), _MOST_OBJECTS
    while todo:
        yield (found := todo.popleft())
        path, value, holders = found
        kind: type = type(value)
        is_new = seen is None or id(value) not in seen
        if left and len(path) < deepest and is_new and _may_hold_options(kind):
            if seen is not None and len(path) == 1:
                seen.add(id(value))
            members, left = _members(value), left - 1
            inside = (*holders, kind)
            todo += (((*path, it.lstrip("_")), members[it], inside) for it in choose(members))


@functools.lru_cache(maxsize=1024)
def _may_hold_options(kind: type) -> bool:
    if issubclass(kind, type | FunctionType | ModuleType):
        return False
    return is_a_bag(kind) or not is_low_level(str(kind.__module__))


def is_a_bag(kind: type) -> bool:
    """Whether its members are whatever it was given, as those of a dict or a namespace are."""
    return issubclass(kind, dict) or any(it.__name__.endswith("Namespace") for it in kind.__mro__)


def _members(thing: Any) -> dict[str, Any]:
    """Its class's plain attributes, its own, its items if it is a dict, and its submodules."""
    kind: type = type(thing)
    members, descriptor = _of_the_class(kind)
    own = descriptor.__get__(thing) if descriptor else {}
    items = dict.items(thing) if issubclass(kind, dict) else ()
    pairs = itertools.islice(itertools.chain(dict.items(own), items), _MOST_MEMBERS)
    found = members | {name: it for name, it in pairs if type(name) is str}
    return found | found["_modules"] if type(found.get("_modules")) is dict else found


@functools.lru_cache(maxsize=1024)
def _of_the_class(kind: type) -> tuple[dict[str, Any], Any]:
    bases = [vars(it) for it in reversed(kind.__mro__)]
    every = {name: it for base in bases for name, it in base.items()}
    members = {name: it for name, it in every.items() if type(it) in (bool, int, float)}
    descriptors = (base.get("__dict__") for base in bases)
    return members, next((it for it in descriptors if type(it) in _BUILT_IN), None)


def plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if (kind.__module__, kind.__name__) == _DTYPE:
        return value
    return "a path" if os.PathLike in kind.__mro__ or kind.__module__ == "pathlib" else OBJECT


def code_of(kind: type, name: str) -> CodeType | None:
    """Of a method or a property."""
    return next(codes_of(kind, name), None)


def codes_of(kind: type, name: str) -> Iterator[CodeType]:
    """In each base class that has one, and without decorators."""
    for found in (vars(it).get(name) for it in kind.__mro__):
        found = found.fget if type(found) is property else found
        while type(found) is FunctionType and "__wrapped__" in vars(found):
            found = vars(found)["__wrapped__"]
        if type(found) is FunctionType:
            yield found.__code__


def _names_in(code: CodeType) -> set[str]:
    texts: Iterable[Any] = (it for it in code.co_consts if type(it) is str and it.isidentifier())
    return {*code.co_names, *texts}


def parameters_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
