"""Copies of a few model calls, for `trials=True` to replay after the run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from evalkit.batches.packing import Packed, copy_array, pack
from evalkit.changes.eval_mode import current_autocasts
from evalkit.changes.state import has_hooks_of_the_user, state_of
from evalkit.recording.loop_log import Site

MOST_CALLS = 8  # of each site
MOST_BYTES = 256 << 20  # of all sites together


@dataclass
class SiteCalls:
    model: Module
    autocasts: dict[str, torch.dtype]
    calls: list[Packed] = field(default_factory=list)  # of (args, kwargs)
    watched: int = 0
    left_alone: str = ""  # why


class KeptCalls:
    def __init__(self) -> None:
        self.sites: dict[Site, SiteCalls] = {}
        self._running: tuple[SiteCalls, list[Any]] | None = None

    def before(self, site: Site, model: Module, args: Any, kwargs: Any) -> None:
        self._running = None
        kept = self.sites.setdefault(site, SiteCalls(model, current_autocasts()))
        if kept.model is not model or kept.left_alone or kept.watched >= MOST_CALLS:
            return
        if site.train_mode:
            kept.left_alone = "it is in train mode"
        elif any("Cache" in type(it).__name__ for it in (*args, *kwargs.values())):
            kept.left_alone = "it keeps a cache between calls"
        elif has_hooks_of_the_user(model):
            kept.left_alone = "it has hooks, which would be called again"
        else:
            with _or_left_alone(kept):
                call = pack((args, kwargs))
                others = (it for other, it in self.sites.items() if not other.trains)
                held = sum(old.nbytes for it in others for old in it.calls)
                if held + call.nbytes <= MOST_BYTES:
                    kept.calls.append(call.map(copy_array))
                self._running = kept, state_of(model)

    def after(self) -> None:
        if self._running is not None:
            (kept, before), self._running = self._running, None
            kept.watched += 1
            with _or_left_alone(kept):
                # A first call may fill a table that it then only reads.
                if kept.watched > 1 and state_of(kept.model) != before:
                    kept.left_alone = "it keeps state between calls"
                    kept.calls.clear()


@contextlib.contextmanager
def _or_left_alone(kept: SiteCalls) -> Iterator[None]:
    """As for TorchScript's objects, or under torch.func. It costs one site its trials, no more."""
    try:
        yield
    except Exception:
        kept.left_alone = "its inputs or its state cannot be copied"
        kept.calls.clear()
