"""Takes back the tables that a model caches, and leaves it its records of the run."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from evalkit.base.torch_private import BUFFERS
from evalkit.changes.change import Call
from evalkit.changes.places import Entries, Items, Names, Place
from evalkit.changes.reach import CACHE, Found, is_lazy, names_in, reachable
from evalkit.metrics.contract import looks_like_a_metric

_INTERNAL = frozenset(vars(torch.nn.Module())) - {BUFFERS}


@contextlib.contextmanager
def dropping_caches(call: Call, model: Any) -> Iterator[Call]:
    """What `call` caches in a lower precision does not outlive the block.

    Within reach of the model's `forward`, any new table is a cache. Elsewhere, as in `predict`, it
    is one only if the first call makes it and later calls leave it alone.
    """
    seen: dict[int, Any] = {}
    used = used_by_forward(model, seen)
    caches = Caches([it for it in used if not looks_like_a_metric(it.module)])
    own = [Entries(vars(model), but=_INTERNAL)] if _is_plain(model) else []
    others = (it.thing for root in (*own, call) for it in reachable(root, seen, only_caches=True))
    once, calls = _SetOnce([it for it in others if issubclass(type(it), Place)]), 0

    def watched(model: Any, inputs: Any) -> Any:
        nonlocal calls
        output, calls = call(model, inputs), calls + 1
        if calls == 1:
            once.note()
        return output

    try:
        yield watched
    finally:
        caches.drop()
        if calls > 1:
            once.drop()


def used_by_forward(model: Any, seen: dict[int, Any], method: str = "forward") -> Iterator[Found]:
    """Its submodules, and those of its own attributes that `forward` or a helper names."""
    if not _is_plain(model):
        yield from reachable(model, seen, only_caches=True)
        return
    names = _names_from(model, method, _names_from(model, "forward", set()))
    seen[id(model)], names = model, names - _INTERNAL - {BUFFERS}
    places = [Names(it, sorted(names)) for it in (vars(model), vars(model)[BUFFERS])]
    for root in (*places, *model.children(), type(model)):
        yield from reachable(root, seen, only_caches=True, module=model)


def _is_plain(model: Any) -> bool:
    is_special = isinstance(model, torch.jit.ScriptModule) or is_lazy(model)
    return isinstance(model, torch.nn.Module) and not is_special


def _names_from(model: Any, method: str, names: set[str]) -> set[str]:
    found = (vars(it).get(method) for it in type(model).__mro__ if it is not torch.nn.Module)
    for function in (inspect.unwrap(getattr(it, "fget", it)) for it in found if it is not None):
        if inspect.isfunction(function):
            texts = (it for it in function.__code__.co_consts if type(it) is str)
            for name in {*names_in(function.__code__), *texts} - names:
                names.add(name)
                _names_from(model, name, names)
    return names


class Caches:
    """A place that comes to hold a new table is put back, with its module's attributes.

    They go together, as a table and its length do.
    """

    def __init__(self, found: list[Found]) -> None:
        self._places = [it for it in found if issubclass(type(it.thing), Place)]
        self._clears = [cleared_if_filled(it.thing) for it in found if type(it.thing) is CACHE]

    def drop(self) -> None:
        filled = [it for it in self._places if _has_a_new_table(it.thing)]
        attributes = {id(getattr(it.module, "__dict__", None)) for it in filled}
        for it in (*filled, *(it for it in self._places if id(it.thing.holder) in attributes)):
            it.thing.restore()
        for clear in self._clears:
            clear()


class _SetOnce:
    def __init__(self, places: list[Place]) -> None:
        self._places = places
        self._noted: dict[Place, dict[Any, Any]] = {}

    def note(self) -> None:
        self._noted = {it: it.by_key(it.read()) for it in self._places if _has_a_new_table(it)}

    def drop(self) -> None:
        """What has changed again since is a record, and so is a place that has gone on growing."""
        for place, noted in self._noted.items():
            now, before = place.by_key(place.read()), place.by_key(place.before)
            changed = {key: it for key, it in now.items() if it is not noted.get(key)}
            settled = (it for key, it in now.items() if key not in changed)
            new = [it for it in settled if not any(it is old for old in before.values())]
            if now.keys() == noted.keys() and _holds_a_table(new, depth=4):
                place.before = place.contents_of(before | changed)
                place.restore()


def _has_a_new_table(place: Place) -> bool:
    """What is appended to a list is a record."""
    if isinstance(place, Items) and len(place.read()) > len(place.before):
        return False
    return any(_holds_a_table(it, depth=3) for it in place.newcomers())


def _holds_a_table(value: Any, depth: int) -> bool:
    """A single number or a count is none."""
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and (value.is_floating_point() or value.is_complex())
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
    children = parts if isinstance(parts, list | tuple) else parts.values()
    return depth > 0 and any(_holds_a_table(it, depth - 1) for it in children)


def cleared_if_filled(cache: Any) -> Callable[[], Any]:
    """`functools.cache` cannot give up single entries."""
    before = cache.cache_info().misses
    return lambda: cache.cache_info().misses == before or cache.cache_clear()
