"""`autocast`: a lower precision for the model calls in code that cannot be edited."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.libraries import METRIC_LIBRARIES, within
from evalkit.base.module_calls import Gate
from evalkit.changes.catalog.precision import Precision
from evalkit.changes.eval_mode import device_of


@contextlib.contextmanager
def autocast(precision: str) -> Iterator[None]:
    """Run this thread's model calls under `no_grad` in "bf16", "fp16" or "tf32".

    Unlike `torch.autocast`, it leaves training and the metrics alone, gives float32 outputs, and
    holds where the caller turns autocast off. It changes the outputs slightly.
    """
    change, gate = Precision(precision), Gate()

    def call(module: Module, run: Any, args: Any, kwargs: Any) -> Any:
        if next(module.parameters(), None) is None:  # it may only pass the call on to a model
            return run(*args, **kwargs)
        try:
            gate.is_open = False
            if torch.is_grad_enabled() or is_for_a_metric(module):
                return run(*args, **kwargs)
            device = device_of(module) or torch.device("cpu")
            return change.around(lambda *_: run(*args, **kwargs), device)(module, None)
        finally:
            gate.is_open = True

    with gate.leading_to(call):
        yield


def is_for_a_metric(module: Module) -> bool:
    """As the network inside FID is."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    names = (*callers, *(it.__module__ for it in type(module).__mro__))
    return any(within(str(it), METRIC_LIBRARIES) for it in names)
