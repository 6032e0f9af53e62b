"""The three things that `evaluate` asks of a batch, and their defaults."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.base.errors import InputError


@dataclass(frozen=True)
class Steps:
    predict: Callable[[Any, Any], Any] | None
    truth: Callable[[Any], Any] | None
    count: Callable[[Any], int] | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not callable(value):
                raise InputError(f"{name} must be a function or None, not {value!r}.")

    def check(self, batch: Any) -> None:
        needed = 2 if self.truth is None else 1 if self.predict is None else 0
        if not needed or (isinstance(batch, tuple | list) and len(batch) >= needed):
            return
        if isinstance(batch, Mapping):
            keys = list(batch)
            labels = [
                k for k in keys if any(w in str(k).lower() for w in ("label", "target", "seg"))
            ]
            first = next((key for key in keys if key not in labels), "input")
            last = (labels or keys or ["target"])[-1]
            what, inputs, target = f"a mapping with the keys {keys}", f"[{first!r}]", f"[{last!r}]"
        else:
            what, inputs, target = f"a {type(batch).__name__}", "...", "..."
        raise InputError(
            f"The defaults need batches of (inputs, target), and this one is {what}. Say which "
            f"part is which:\n    predict=lambda model, batch: model(batch{inputs}),\n"
            f"    truth=lambda batch: batch{target},"
        )

    def inputs(self, batch: Any) -> Any:
        """The part of the batch that has to be where the model is."""
        self.check(batch)
        return batch[0] if self.predict is None else batch

    def output(self, model: Any, inputs: Any) -> Any:
        return model(inputs) if self.predict is None else self.predict(model, inputs)

    def target(self, batch: Any) -> Any:
        return batch[1] if self.truth is None else self.truth(batch)


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, torch.nn.Module):
        return None
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return None if first is None else first.device
