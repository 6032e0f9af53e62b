"""The global random generators of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.system.interrupts import on_main_thread

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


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


class Draws:
    """All of them as they are now, with those of the GPUs."""

    def __init__(self) -> None:
        self._host = RandomState.current()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def _marks(self) -> list[Any]:
        python, (_, keys, *place), own = self._host
        return [python, keys.tobytes(), place, *(it.numpy().tobytes() for it in (own, *self._gpus))]

    def is_like(self, other: "Draws") -> bool:
        return self._marks() == other._marks()

    def have_moved(self) -> bool:
        return not self.is_like(Draws())

    def restore(self) -> None:
        self._host.restore()
        if self._gpus:
            torch.cuda.set_rng_state_all(self._gpus)


def may_rewind() -> bool:
    """All threads share the generators, so another thread must not rewind the main one's draws."""
    return on_main_thread()


@contextlib.contextmanager
def fixed_seed(seed: int = 0) -> Iterator[None]:
    """Draw the same numbers in every process, and afterwards go on as if none had been drawn."""
    if not may_rewind():
        yield
        return
    before = RandomState.current()
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        before.restore()
