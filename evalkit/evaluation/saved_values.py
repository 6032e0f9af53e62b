"""Any score as JSON, and back. A value is saved whole or refused, and loading runs no code.

What JSON lacks is an object with one key that starts with "$". Other keys double their "$".
"""

import base64
import dataclasses
import datetime
import math
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set, ValuesView
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch

from evalkit.evaluation import saved_tables
from evalkit.timing import storage

_DEEPEST = 50

# Values that their text describes in full, and what reads that text.
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "$complex": (complex, complex),
    "$decimal": (Decimal, Decimal),
    "$path": (PurePath, Path),
    "$uuid": (UUID, UUID),
    "$datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "$date": (datetime.date, datetime.date.fromisoformat),
    "$time": (datetime.time, datetime.time.fromisoformat),
}


class CannotSave(Exception):
    """`steps` are the keys that lead to the value, and the message describes it."""

    def __init__(self, what: str, steps: tuple[Any, ...]) -> None:
        super().__init__(what)
        self.steps = steps


class Fields(dict[str, Any]):
    """Stands for a dataclass, whose class is not in the file."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Scores(dict[str, Any]):
    """Those of a file. Tables print in full, as lists do, so that "..." never looks like a loss."""

    def __repr__(self) -> str:
        if (pandas := sys.modules.get("pandas")) is None:
            return super().__repr__()
        with pandas.option_context("display.max_rows", None, "display.max_columns", None):
            return super().__repr__()


class Named(tuple[Any, ...]):
    """Stands for a named tuple, whose class is not in the file."""

    def __getattr__(self, name: str) -> Any:
        if name == "_fields":
            return tuple(vars(self))[: len(self)]
        if name == "_asdict":
            return vars(self).copy
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={it!r}' for name, it in vars(self).items())})"


def to_json(value: Any, steps: tuple[Any, ...] = ()) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if len(steps) > _DEEPEST:
        raise CannotSave(f"holds itself, or is over {_DEEPEST} levels deep", steps[:2])
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _array(value, steps)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if isinstance(value, str):
        text = str.__str__(value)
        return text if _is_utf8(text) else {"$text": _base64(text.encode(errors="surrogatepass"))}
    if "pandas" in sys.modules and (parts := saved_tables.taken_apart(value)) is not None:
        return {"$pandas": to_json(parts, steps)}
    if (fields := _fields_of(value)) is not None:
        return {"$fields": _mapping(fields, steps)}
    if isinstance(value, Mapping):
        return _mapping(value, steps)
    if isinstance(value, list | tuple | deque | range | Set | ValuesView):
        return _collection(value, steps)
    return _single(value, steps)


def _array(value: Any, steps: tuple[Any, ...]) -> Any:
    if isinstance(value, torch.Tensor) and value.is_nested:
        return to_json(list(value.unbind()), steps)
    if (size := math.prod(value.shape)) > storage.MOST_NUMBERS:
        raise CannotSave(f"has {size:,} values, over the limit of {storage.MOST_NUMBERS:,}", steps)
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            raise CannotSave("is a tensor without data", steps)
        value = value.detach().cpu()
        value = value.dequantize() if value.is_quantized else value.to_dense()
        return to_json(value.tolist(), steps)
    if value.dtype.names:
        return _mapping({name: value[name] for name in value.dtype.names}, steps)
    if value.dtype.kind in "mM":  # tolist() would give nanoseconds as plain integers
        if value.ndim:
            return to_json(list(np.asarray(value)), steps)
        return {"$numpy_time": [value.dtype.str, int(value.astype("i8"))]}
    if value.dtype.char in "gG":
        raise CannotSave("has more precision than float64", steps)
    return to_json(value.tolist(), steps)


def _fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Fields):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        names = [it.name for it in dataclasses.fields(value) if hasattr(value, it.name)]
        return {name: getattr(value, name) for name in names} | _public_attributes(value)
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _public_attributes(value: Any) -> dict[str, Any]:
    return {key: it for key, it in getattr(value, "__dict__", {}).items() if key[:1] != "_"}


def _mapping(value: Mapping[Any, Any], steps: tuple[Any, ...]) -> Any:
    items = [(to_json(key, (*steps, key)), to_json(it, (*steps, key))) for key, it in value.items()]
    if all(isinstance(key, str) for key, _ in items):
        return {f"${key}" if key.startswith("$") else key: it for key, it in items}
    _check_distinct([key for key, _ in items], steps)
    return {"$items": list(map(list, items))}


def _collection(value: Any, steps: tuple[Any, ...]) -> Any:
    if _are_plain_numbers(value):  # many times faster, for a large array
        items = list(value)
    else:
        items = [to_json(it, (*steps, at)) for at, it in enumerate(value)]
    if isinstance(value, Set):
        _check_distinct(items, steps)
        return {"$frozenset" if isinstance(value, frozenset) else "$set": items}
    if not isinstance(value, tuple):
        return items
    if not (names := getattr(value, "_fields", None) or getattr(value, "__match_args__", None)):
        return {"$tuple": items}
    # SciPy's results have attributes beyond their items.
    extra = {key: it for key, it in _public_attributes(value).items() if key not in names}
    return {"$named": [list(names), items, _mapping(extra, steps)]}


def _are_plain_numbers(values: Any) -> bool:
    kinds = set(map(type, values))
    return kinds <= {int, bool} or (kinds == {float} and all(map(math.isfinite, values)))


def _check_distinct(keys: list[Any], steps: tuple[Any, ...]) -> None:
    try:
        distinct = len(set(map(from_json, keys)))
    except TypeError:
        distinct = 0
    if distinct < len(keys):
        raise CannotSave("has keys that are not numbers, text or tuples of them", steps)


def _single(value: Any, steps: tuple[Any, ...]) -> Any:
    if isinstance(value, bytes | bytearray):
        return {"$bytes": _base64(value)}
    if isinstance(value, Fraction):
        return {"$fraction": [value.numerator, value.denominator]}
    if isinstance(value, datetime.timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    for tag, (kind, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: to_json(str(value))}
    raise CannotSave(f"is a {type(value).__qualname__}, which JSON cannot hold", steps)


def _is_utf8(text: str) -> bool:
    """A file name may not be."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        if not {list, dict}.isdisjoint(map(type, value)):
            return list(map(from_json, value))
        return value
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (tag := next(iter(value))).startswith("$") and tag[:2] != "$$":
        return _tagged(tag, from_json(value[tag]))
    return {key.removeprefix("$"): from_json(it) for key, it in value.items()}


def _tagged(tag: str, content: Any) -> Any:
    match tag, content:
        case "$float", "nan" | "inf" | "-inf":
            return float(content)
        case "$tuple", list():
            return tuple(content)
        case "$set", list():
            return set(content)
        case "$frozenset", list():
            return frozenset(content)
        case "$items", list():
            return dict(content)
        case "$fields", dict():
            return Fields(content)
        case "$named", [list(names), list(items), dict(extra)]:
            named = Named(items)
            vars(named).update(zip(names, items, strict=True), **extra)
            return named
        case "$bytes", str():
            return base64.b64decode(content)
        case "$text", str():
            return base64.b64decode(content).decode(errors="surrogatepass")
        case "$fraction", [int(above), int(below)]:
            return Fraction(above, below)
        case "$timedelta", [int(), int(), int()]:
            return datetime.timedelta(*content)
        case "$numpy_time", [str(dtype), int(ticks)] if np.dtype(dtype).kind in "mM":
            return np.array(ticks, "i8").astype(dtype)[()]
        case "$pandas", dict():
            return saved_tables.put_together(content)
        case _, str() if tag in _AS_TEXT:
            return _AS_TEXT[tag][1](content)
    raise ValueError(f"it holds a {tag[:20]} that this evalkit cannot read")
