"""Has a loader pin its batches on a thread, ahead of their copies to a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from evalkit.base import clock
from evalkit.batches.walking import children
from evalkit.changes.change import Alters, Change
from evalkit.data.rebuilding import loading, role_of
from evalkit.trials.faster.ledger import Ledger
from evalkit.trials.race import Gain

_MOST_ROUNDS = 3


class PinMemory(Change):
    name, alters = "pin_memory", Alters.TIMING

    def on_loader(self, loader: Any) -> Any:
        plan = getattr(loader, role_of(loader))
        return loading(loader, plan, pin_memory=True, in_order=loader.in_order)

    def for_good(self, device: str) -> str:
        return "Give the DataLoader pin_memory=True."


class Pinning:
    """For one dataset. Whole passes race in turns, after one to warm up."""

    def __init__(self, dataset: Any, ledger: Ledger) -> None:
        self._entry = ledger.entry(object(), type(dataset).__name__, PinMemory)
        self._times: list[float] = []  # plain and pinned in turn, or pinned once that has won
        self._gain: Gain | None = None
        self.is_off = False

    @staticmethod
    def suits(loader: Any) -> bool:
        return bool(loader.num_workers) and not (loader.pin_memory or loader.persistent_workers)

    def begin(self, loader: Any) -> tuple[Any, Callable[[Callable[[], Any]], Any]]:
        """The loader for this pass, and what stands in for its fetches."""
        began, is_pinned = clock.now(), self._gain is not None or len(self._times) % 2 == 1

        def fetch(load: Callable[[], Any]) -> Any:
            try:
                batch = load()
            except StopIteration:
                self._end(clock.now() - began)
                raise
            self._entry.calls += is_pinned
            if not is_pinned and not _can_be_pinned(batch):
                self.is_off = True
                self._entry.refuse("Its batches hold more than plain tensors, lists and dicts.")
            return batch

        return PinMemory(True).on_loader(loader) if is_pinned else loader, fetch

    def _end(self, seconds: float) -> None:
        if self._gain is not None:
            self._entry.seconds += seconds * (self._gain.ratio - 1)
            return
        self._times.append(seconds)
        if len(self._times) % 2 == 0:
            gain, rounds = Gain.of(self._times[::2], self._times[1::2]), len(self._times) // 2
            if gain.is_clear:
                self._gain = gain
                self._entry.keep(PinMemory(True), "cuda")
            elif gain.is_hopeless(rounds) or rounds == _MOST_ROUNDS:
                self.is_off = True
                self._entry.refuse(
                    f"It was {gain.ratio:.2f} times as fast, which is no clear gain."
                )


def _can_be_pinned(value: Any) -> bool:
    """Pinning makes a list of a tuple, and fails on a tensor that is expanded."""
    if type(value) in (list, dict):
        return all(_can_be_pinned(it) for _, it in children(value) or ())
    is_dense = type(value) is torch.Tensor and not value.is_sparse and value.is_contiguous()
    return is_dense or isinstance(value, int | float | str)
