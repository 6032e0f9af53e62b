"""Whether calling a model changes it. Such a model must not be called behind the user's back."""

import itertools
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import nn

from evalkit.base.libraries import is_installed
from evalkit.base.torch_private import forward_hooks, version_of
from evalkit.batches.fingerprints import fingerprint

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def state_of(model: nn.Module) -> list[Any]:
    """A summary of its buffers and attributes, to compare with a later one."""
    return [
        (name, _summary(value, 2))
        for module in model.modules()
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items())
        if name not in _OF_EVERY_MODULE
    ]


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), version_of(value), fingerprint(value, read_devices=False)
    if isinstance(value, int | float | str | None):
        return repr(value)
    if not depth:
        return id(value)
    inside = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, list | tuple) else inside.values()
    size = len(value) if isinstance(value, Sized) and not hasattr(value, "__dict__") else 0
    return id(value), size, [_summary(it, depth - 1) for it in itertools.islice(parts, 16)]


def has_hooks_of_the_user(model: nn.Module) -> bool:
    """Such as those that collect features in a list."""
    hooks = (hook for module in model.modules() for hook in forward_hooks(module))
    functions = (getattr(hook, "func", hook) for hook in hooks)
    codes = (getattr(it, "__code__", None) or type(it).__call__.__code__ for it in functions)
    return not all(is_installed(code.co_filename) for code in codes)
