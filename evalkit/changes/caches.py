"""Takes back the tensors that a model caches, and leaves it the totals that it adds up."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from evalkit.changes.change import Call
from evalkit.changes.places import Items, Place
from evalkit.changes.reach import CACHE, Found, reachable


@contextlib.contextmanager
def dropping_caches(call: Call, model: Any) -> Iterator[Call]:
    """What `call` caches in a lower precision does not outlive the block."""
    caches = Caches([it for it in reachable(model, {}, only_caches=True) if not _scores(it.module)])
    is_first = True

    def watched(model: Any, inputs: Any) -> Any:
        nonlocal is_first
        output = call(model, inputs)
        if is_first:
            is_first = False
            caches.note_first_call()
        return output

    try:
        yield watched
    finally:
        caches.drop()


def _scores(module: Any) -> bool:
    return all(hasattr(type(module), it) for it in ("update", "compute"))


class Caches:
    """A place that comes to hold a cached tensor is put back, with its module's attributes.

    They go together, as a table and its length do. A record of the run is no cache: what is
    appended to a list, a single number, a count, or a total that keeps its shape as it changes.
    """

    def __init__(self, found: list[Found]) -> None:
        self._places = [it for it in found if issubclass(type(it.thing), Place)]
        self._clears = [cleared_if_filled(it.thing) for it in found if type(it.thing) is CACHE]
        self._at_first: dict[Place, list[torch.Tensor]] = {}

    def note_first_call(self) -> None:
        new = {it.thing: _new_tensors(it.thing) for it in self._places}
        self._at_first = {place: [it.clone() for it in own] for place, own in new.items() if own}

    def drop(self) -> None:
        filled = [it for it in self._places if self._is_filled(it.thing)]
        attributes = {id(getattr(it.module, "__dict__", None)) for it in filled}
        for it in (*filled, *(it for it in self._places if id(it.thing.holder) in attributes)):
            it.thing.restore()
        for clear in self._clears:
            clear()

    def _is_filled(self, place: Place) -> bool:
        now, first = _new_tensors(place), self._at_first.get(place, [])
        return len(now) != len(first) or not all(map(_is_a_total, now, first))


def _is_a_total(now: torch.Tensor, first: torch.Tensor) -> bool:
    is_alike = now.itemsize >= 4 and (now.shape, now.dtype) == (first.shape, first.dtype)
    return is_alike and not torch.allclose(now, first.to(now.device), 0, 0, equal_nan=True)


def _new_tensors(place: Place) -> list[torch.Tensor]:
    if isinstance(place, Items) and len(place.read()) > len(place.before):
        return []
    found = (tensor for it in place.newcomers() for tensor in _tensors_in(it, depth=3))
    return [it for it in found if it.ndim and (it.is_floating_point() or it.is_complex())]


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        for child in parts if isinstance(parts, list | tuple) else parts.values():
            yield from _tensors_in(child, depth - 1)


def cleared_if_filled(cache: Any) -> Callable[[], Any]:
    """`functools.cache` cannot give up single entries."""
    before = cache.cache_info().misses
    return lambda: cache.cache_info().misses == before or cache.cache_clear()
