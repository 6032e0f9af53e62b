"""Turns chunks of any length into batches of one length."""

from collections import deque
from typing import Any

import numpy as np
import torch

from evalkit.base.errors import InputError
from evalkit.batches.walking import Path, leaves, with_leaves

_ARRAYS = (torch.Tensor, np.ndarray)


def _name(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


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
        fields = {_name(path): field for path, field in leaves(chunk, into_lists=False)}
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
        return with_leaves(self._like, lambda path: joined[_name(path)]), size


def _error(number: int, path: str, problem: str) -> InputError:
    where = f"In chunk {number}, the field {path}" if path else f"Chunk {number}"
    return InputError(
        f"{where} {problem}, so it cannot be regrouped. Make fetch() give matching fields, or "
        "pass batch_size=None to take chunks as they are."
    )
