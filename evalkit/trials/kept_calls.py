"""Copies of a few model calls, for the trials to replay after the run."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch.nn import Module

from evalkit.batches.packing import Packed, copy_array, pack
from evalkit.batches.padding import is_a_cache
from evalkit.changes.eval_mode import current_autocasts, device_of
from evalkit.recording.loop_log import Site
from evalkit.trials.effects import why_only_once

FEWEST_CALLS, FEWEST_ROWS = 8, 256  # of each site, where there are as many
MOST_BYTES = 256 << 20  # of all sites together
_MOST_HELD = 0.1  # of a device's free memory, for models that the program may have let go of


@dataclass
class Calls:
    """From one site."""

    model: "weakref.ref[Module]"
    kind: Hashable  # the same for calls of one model, in one mode, with like arguments
    autocasts: dict[str, torch.dtype]
    with_grad: bool
    outline: Hashable  # of the model
    left_alone: str  # why
    kept: list[Packed] = field(default_factory=list)  # of (args, kwargs)
    rows: int = 0
    nbytes: int = 0
    is_full: bool = False

    def why_not_now(self, model: Module) -> str:
        is_the_same = _outline(model) == self.outline
        return _why_not(model) if is_the_same else "it was changed after it was validated"


class KeptCalls:
    def __init__(self) -> None:
        self.sites: dict[Site, Calls] = {}
        self._held: dict[int, tuple[Module, int]] = {}  # with its bytes

    def offer(self, site: Site, model: Module, args: Any, kwargs: Any) -> bool:
        """Whether it wants that site's next call too."""
        calls = self.sites.get(site) or self._meet(site, model, args, kwargs)
        if any(map(is_a_cache, (*args, *kwargs.values()))):
            calls.left_alone = "it keeps a cache between calls"
        if calls.model() is not model or calls.left_alone or calls.is_full:
            return False
        try:
            call = pack((args, kwargs))
            held = sum(it.nbytes for it in self.sites.values())
            if fits := held + call.nbytes <= MOST_BYTES:
                calls.kept.append(call.map(copy_array))
                calls.rows, calls.nbytes = (
                    calls.rows + max(site.rows, 1),
                    calls.nbytes + call.nbytes,
                )
            calls.is_full = not fits or (
                len(calls.kept) >= FEWEST_CALLS and calls.rows >= FEWEST_ROWS
            )
        except Exception:  # as for TorchScript's objects, or under torch.func
            calls.left_alone = "its inputs cannot be copied"
        return not (calls.is_full or calls.left_alone)

    def _meet(self, site: Site, model: Module, args: Any, kwargs: Any) -> Calls:
        autocasts, with_grad = current_autocasts(), torch.is_grad_enabled()
        types = [type(it) for it in args], {name: type(it) for name, it in kwargs.items()}
        kind = id(model), with_grad, repr((autocasts, types))
        why = "it is in train mode" if site.train_mode else _why_not(model)
        calls = Calls(weakref.ref(model), kind, autocasts, with_grad, _outline(model), why)
        if not calls.left_alone:
            self._hold(model)
        return self.sites.setdefault(site, calls)

    def _hold(self, model: Module) -> None:
        """A script's `main` lets go of its model before the trials begin."""
        weights = (it for it in model.parameters() if not torch.nn.parameter.is_lazy(it))
        nbytes, device = sum(it.numel() * it.element_size() for it in weights), device_of(model)
        on_a_gpu = device is not None and device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if on_a_gpu else psutil.virtual_memory().available
        if sum(it for _, it in self._held.values()) + nbytes <= _MOST_HELD * free:
            self._held[id(model)] = model, nbytes


def _outline(model: Module) -> Hashable:
    weights = frozenset((it.dtype, it.device) for it in model.parameters())
    return tuple(map(id, model.modules())), weights


def _why_not(model: Module) -> str:
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized():
        return "it runs on ranks, and could wait for another"
    return why_only_once(model)
