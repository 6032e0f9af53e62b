"""`autocast`: a lower precision for the model calls in code that cannot be edited."""

import contextlib
import threading
import traceback
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from evalkit.base import torch_private
from evalkit.base.libraries import METRIC_LIBRARIES, within
from evalkit.base.patches import wrapped
from evalkit.changes.catalog.precision import Precision
from evalkit.changes.eval_mode import device_of


@contextlib.contextmanager
def autocast(precision: str) -> Iterator[None]:
    """Run this thread's model calls under `no_grad` in "bf16", "fp16" or "tf32".

    Unlike `torch.autocast`, it leaves training and the metrics alone, gives float32 outputs, and
    holds where the caller turns autocast off. It changes the outputs slightly.
    """
    change, thread = Precision(precision), threading.get_ident()
    owner, name, plain_call = torch_private.module_call_hook()
    running: list[Module] = []

    def wrap(outer: Any) -> Any:
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            run = (outer and outer.__get__(module)) or plain_call(module)
            if next(module.parameters(), None) is None:  # it may only pass the call on to a model
                return run(*args, **kwargs)
            running.append(module)
            try:
                if torch.is_grad_enabled() or _is_for_a_metric(module):
                    return run(*args, **kwargs)
                device = device_of(module) or torch.device("cpu")
                return change.around(lambda *_: run(*args, **kwargs), device)(module, None)
            finally:
                running.pop()

        class Hook:
            def __get__(self, module: Module | None, kind: Any = None) -> Any:
                if module is None:
                    return self
                if running or threading.get_ident() != thread:
                    return outer and outer.__get__(module)
                return MethodType(call, module)

        torch_private.never_compile(call, Hook.__get__, inside=False)
        return Hook()

    with wrapped(owner, name, wrap):
        yield


def _is_for_a_metric(module: Module) -> bool:
    """As the network inside FID is."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    names = (*callers, *(it.__module__ for it in type(module).__mro__))
    return any(within(str(it), METRIC_LIBRARIES) for it in names)
