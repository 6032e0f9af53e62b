"""Turns chunks of any length into batches of one length."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from evalkit.base.errors import InputError

_ARRAYS = (torch.Tensor, np.ndarray)


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values of a container. A list of samples is a field, and not a container."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple) else None


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    parts = _parts(value)
    if parts is None:
        yield path, value
    for key, part in parts or ():
        yield from _fields(part, f"{path}[{key!r}]")


def _rebuilt(like: Any, fields: dict[str, Any], path: str = "") -> Any:
    parts = _parts(like)
    if parts is None:
        return fields[path]
    values = {key: _rebuilt(part, fields, f"{path}[{key!r}]") for key, part in parts}
    if isinstance(like, Mapping):
        mapping: Any = copy.copy(like)
        for key, value in values.items():
            mapping[key] = value
        return mapping
    return like._make(values.values()) if hasattr(like, "_make") else type(like)(values.values())


def _kind(field: Any) -> str:
    """What has to be the same for two fields to be joined."""
    if isinstance(field, list):
        return "a list"
    dtype = (
        field.dtype.kind
        if isinstance(field, np.ndarray) and field.dtype.kind in "SU"
        else field.dtype
    )
    shape = ", ".join(["n", *map(str, field.shape[1:])])
    what = "a tensor" if isinstance(field, torch.Tensor) else "an array"
    return f"{what} of {dtype}, shaped ({shape})"


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], list):
        return [sample for piece in pieces for sample in piece]
    return torch.cat(pieces) if isinstance(pieces[0], torch.Tensor) else np.concatenate(pieces)


class Regrouper:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._chunks: deque[tuple[dict[str, Any], int]] = deque()
        self._used = 0  # samples of the first chunk that have been given out
        self._like: Any = None
        self._kinds: dict[str, str] = {}
        self.waiting = 0

    @property
    def full(self) -> bool:
        return self.waiting >= self._batch_size

    def add(self, chunk: Any, number: int) -> None:
        if isinstance(chunk, list) and any(isinstance(item, _ARRAYS) for item in chunk):
            raise InputError(
                f"Chunk {number} is a list with arrays in it, which could be fields or samples. "
                "Return tuple(chunk) for fields, or (chunk,) for samples."
            )
        fields = dict(_fields(chunk))
        lengths = {}
        for path, field in fields.items():
            if not isinstance(field, list) and not (isinstance(field, _ARRAYS) and field.ndim):
                raise _error(number, path, f"is a {type(field).__name__} with no sample dimension")
            lengths[path] = len(field)
        first, length = next(iter(lengths.items()), ("", 0))
        for path in (path for path in lengths if lengths[path] != length):
            raise _error(number, path, f"has {lengths[path]} samples, and {first} has {length}")
        if not length:
            return
        kinds = {path: _kind(field) for path, field in fields.items()}
        if not self._kinds:
            self._like, self._kinds = chunk, kinds
        for path in {**self._kinds, **kinds}:
            now, before = kinds.get(path, "missing"), self._kinds.get(path, "missing")
            if now != before:
                raise _error(number, path, f"is {now}, and in earlier chunks it is {before}")
        self._chunks.append((fields, length))
        self.waiting += length

    def take(self) -> tuple[Any, int]:
        """A full batch or, if there is too little for one, the tail. Also gives its length."""
        size = missing = min(self._batch_size, self.waiting)
        pieces = []
        while missing:
            fields, length = self._chunks[0]
            part = slice(self._used, min(length, self._used + missing))
            pieces.append({path: field[part] for path, field in fields.items()})
            missing, self._used = missing - (part.stop - part.start), part.stop % length
            if not self._used:
                self._chunks.popleft()
        self.waiting -= size
        joined = {path: _joined([piece[path] for piece in pieces]) for path in self._kinds}
        return _rebuilt(self._like, joined), size


def _error(number: int, path: str, problem: str) -> InputError:
    where = f"In chunk {number}, the field {path}" if path else f"Chunk {number}"
    return InputError(
        f"{where} {problem}, so it cannot be regrouped. Make fetch() give matching fields, or "
        "pass batch_size=None to take chunks as they are."
    )
