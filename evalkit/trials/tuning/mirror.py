"""Turns each model into its opposite, to see whether equal scores are more than luck.

An untrained model may predict nothing but background, and get a Dice of 0 in any batches. Its
opposite predicts foreground, and shows whether the score depends on the batches.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.module_calls import Gate
from evalkit.batches.packing import with_tensors


def mirrored() -> contextlib.AbstractContextManager[None]:
    gate = Gate()

    def call(module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() or next(module.parameters(), None) is None:
            return run(*args, **kwargs)
        try:
            gate.is_open = False
            return with_tensors(run(*args, **kwargs), _opposite)
        finally:
            gate.is_open = True

    return gate.leading_to(call)


def _opposite(output: torch.Tensor) -> torch.Tensor:
    """Logits change their order, and probabilities stay probabilities."""
    return 1 - output if output.is_floating_point() else output
