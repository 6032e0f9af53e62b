"""Takes back the tensors that a model cached under a setting, so that they do not outlive it."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}
_DEEPEST, _LARGEST = 3, 1000  # beyond these it is data, and no cache

Held = list[tuple[Any, Any]]  # each dict or list, with a copy of it


@contextlib.contextmanager
def restoring_caches(model: Any) -> Iterator[None]:
    """Whatever comes to hold a new tensor is put back, and so are its module's attributes.

    They go together, as a table and its length do. What was appended to a list stays, as that is
    a record of the run.
    """
    modules = model.modules() if isinstance(model, nn.Module) else [model]
    # A lazy module is made by its first call, and cannot be unmade.
    saved = [list(_held(it, _DEEPEST)) for it in modules if not _is_lazy(it)]
    try:
        yield
    finally:
        for held in saved:
            if changed := [it for it in held if _has_a_new_tensor(*it)]:
                _restore([held[0], *changed])


def _is_lazy(module: Any) -> bool:
    is_of_that_kind = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    return is_of_that_kind and module.has_uninitialized_params()


def _held(value: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    if not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", None)
    if not isinstance(value, dict | list | tuple) or len(value) > _LARGEST:
        return
    copy = dict(value) if isinstance(value, dict) else list(value)
    if not isinstance(value, tuple):
        yield value, copy
    for key, child in _items(copy) if depth else ():
        is_apart = isinstance(child, nn.Module | torch.Tensor) or inspect.ismodule(child)
        if key not in _BOOKKEEPING and not is_apart:
            yield from _held(child, depth - 1)


def _items(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _has_a_new_tensor(now: Any, before: Any) -> bool:
    old = dict(_items(before))
    items = _items(now if isinstance(now, dict) else now[: len(before)])
    return any(it is not old.get(key) and _holds_a_tensor(it, _DEEPEST) for key, it in items)


def _holds_a_tensor(value: Any, depth: int) -> bool:
    if isinstance(value, torch.Tensor) or not depth:
        return isinstance(value, torch.Tensor)
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
    children = parts if isinstance(parts, list | tuple) else parts.values()
    return any(_holds_a_tensor(it, depth - 1) for it in children)


def _restore(held: Held) -> None:
    for now, before in held:
        if isinstance(now, list):
            now[: len(before)] = before
            continue
        for key in now.keys() - before.keys():
            del now[key]
        for key, value in before.items():
            if key not in now or now[key] is not value:
                now[key] = value
