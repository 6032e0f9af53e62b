"""Finds the operations that would make the host wait for a GPU, without a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evalkit.base.errors import InputError

# These read values, but do not fail on the `meta` device as the others do.
_SHOWS = ("__repr__", "__str__", "__format__")
_MAY_MIX_DEVICES = ("to", "type_as", "copy_", "new_tensor", "__getitem__", "__setitem__")


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.shown, self.mixed = False, ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [it for it in (*args, *kwargs.values()) if isinstance(it, torch.Tensor)]
        if any(it.is_meta for it in tensors):
            if name in _SHOWS:
                self.shown = True
                return ""
            if name not in _MAY_MIX_DEVICES and any(it.is_cpu and it.dim() for it in tensors):
                self.mixed = self.mixed or name
        return func(*args, **kwargs)


def syncs(function: Callable[..., Any], *arguments: torch.Tensor) -> bool:
    """Whether `function` needs a value on the host. By default it gets two tensors of labels."""
    arguments = arguments or (torch.zeros(2, 8, 8, dtype=torch.long),) * 2
    function(*arguments)  # an ordinary mistake is raised here, and not taken for a sync
    stand_ins, failed = [it.to("meta") for it in arguments], False
    with _Watch() as watch:
        try:
            function(*stand_ins)
        except (RuntimeError, TypeError):
            failed = True
    if watch.mixed:
        raise InputError(
            f"{watch.mixed}() gets a tensor on the CPU and one on the device, which fails on a "
            "GPU. Make new tensors with device=target.device, or with target.new_zeros()."
        )
    return failed or watch.shown
