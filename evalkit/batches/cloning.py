"""Copies of a metric that share no state with it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Container, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

from evalkit.batches.packing import Packer, Uncopyable, copy_array

T = TypeVar("T")
_STATELESS = (type, ModuleType, str, bytes)


def clone(value: T, *, strict: bool = True, shares: tuple[type, ...] = ()) -> T:
    """A deep copy that is quick, drops autograd graphs, and shares locks, events and files.

    Anything else that cannot be copied raises `Uncopyable` or, unless `strict`, is shared too.
    So are the arrays of the classes in `shares`.
    """
    cloner = _Cloner(strict, {}, shares)
    packed = cloner.run(value)
    closures = [f for f in packed.leaves if type(f) is FunctionType and any(_captured(f))]
    # A closure over part of the original must refer to the copy instead.
    if closures:
        copied = cloner.memo.copy()
        if any(_reaches(function, copied) for function in closures):
            packed = _Cloner(strict, copied, shares).run(value)
    return packed.map(lambda it: it if isinstance(it, shares) else copy_array(it)).unpack()


def _captured(function: FunctionType) -> Iterator[tuple[str, int, Any]]:
    for at, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            yield "cell", at, cell.cell_contents
    for at, default in enumerate(function.__defaults__ or ()):
        yield "default", at, default


def _reaches(value: Any, copied: Container[int], depth: int = 4) -> bool:
    if type(value) is FunctionType:
        return depth > 0 and any(_reaches(it, copied, depth - 1) for *_, it in _captured(value))
    if isinstance(value, functools.partial):
        return any(_reaches(part, copied, depth) for part in (value.func, *value.args))
    owner = value.__self__ if inspect.isroutine(value) and hasattr(value, "__self__") else value
    return id(owner) in copied and not isinstance(owner, _STATELESS)


@dataclass
class _AsIs:
    value: object


class _Cloner(Packer):
    def __init__(self, strict: bool, copied: Container[int], shares: tuple[type, ...]) -> None:
        super().__init__()
        self._strict, self._copied, self._shares = strict, copied, shares

    def refuses_copy(self, value: object) -> None:
        with contextlib.suppress(Exception):
            if copy.deepcopy(value) is value:  # it never changes, like a regular expression
                return
        if self._strict:
            raise Uncopyable(value) from None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _AsIs:
            return self._keep(value.value)
        if isinstance(value, self._shares):
            return self._keep(value)
        if self._copied and type(value) is FunctionType and _reaches(value, self._copied):
            held = [entry for entry in _captured(value) if _reaches(entry[2], self._copied)]
            cells = [at for kind, at, _ in held if kind == "cell"]
            # The values are set afterwards, since they lead back to the function.
            return _twin, (_AsIs(value), cells), held, None, None, _fill
        return super().reducer_override(value)


def _twin(original: FunctionType, own_cells: list[int]) -> FunctionType:
    cells = enumerate(original.__closure__ or ())
    closure = tuple(CellType() if at in own_cells else cell for at, cell in cells)
    twin = FunctionType(
        original.__code__, original.__globals__, None, original.__defaults__, closure
    )
    twin.__kwdefaults__ = original.__kwdefaults__
    return twin


def _fill(function: FunctionType, held: list[tuple[str, int, Any]]) -> None:
    for kind, at, value in held:
        if kind == "cell":
            (function.__closure__ or ())[at].cell_contents = value
        else:
            defaults = function.__defaults__ or ()
            function.__defaults__ = (*defaults[:at], value, *defaults[at + 1 :])
