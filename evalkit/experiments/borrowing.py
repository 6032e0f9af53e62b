"""Leaves a model and the random generators as they were found."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.interrupts import interruptible
from evalkit.workers.transfer import accelerator


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    torch: torch.Tensor

    @classmethod
    def current(cls) -> "RandomState":
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)


def current_autocasts() -> dict[str, torch.dtype]:
    """By type of device, where autocast is on."""
    kinds = {"cpu", (accelerator() or torch.device("cpu")).type}
    return {
        kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)
    }


def on_device(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Make the model's accelerator the current one, which is the one that a profile times."""
    if device is None or device.type in ("cpu", "meta"):
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


@contextlib.contextmanager
def for_evaluation(model: Any, device: torch.device | None) -> Iterator[None]:
    """Eval mode and no gradients. Afterwards training goes on as if this had not happened."""
    with contextlib.ExitStack() as undo:
        undo.callback(RandomState.current().restore)
        if device is not None and device.type not in ("cpu", "meta"):
            generators = torch.get_device_module(device)
            undo.callback(generators.set_rng_state, generators.get_rng_state(device), device)
        if isinstance(model, torch.nn.Module):
            for module in model.modules():  # some may be frozen in eval mode while the rest trains
                undo.callback(setattr, module, "training", module.training)
            undo.callback(model.train, model.training)
            with interruptible():
                model.eval()
        undo.enter_context(torch.no_grad())
        yield
