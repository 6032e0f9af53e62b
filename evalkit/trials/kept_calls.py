"""Copies of a few model calls, for `trials=True` to replay after the run."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.libraries import is_installed
from evalkit.base.torch_private import forward_hooks
from evalkit.batches.packing import Packed, copy_array, pack
from evalkit.changes.eval_mode import current_autocasts
from evalkit.recording.loop_log import Site
from evalkit.trials.agreement import is_a_cache

FEWEST_CALLS, FEWEST_ROWS = 8, 256  # of each site, where it has them
MOST_BYTES = 256 << 20  # of all sites together


@dataclass
class SiteCalls:
    model: Module
    autocasts: dict[str, torch.dtype]
    with_grad: bool
    left_alone: str  # why
    calls: list[Packed] = field(default_factory=list)  # of (args, kwargs)
    rows: int = 0
    nbytes: int = 0
    is_full: bool = False


class KeptCalls:
    def __init__(self) -> None:
        self.sites: dict[Site, SiteCalls] = {}

    def offer(self, site: Site, model: Module, args: Any, kwargs: Any) -> bool:
        """Whether it wants that site's next call too."""
        if (kept := self.sites.get(site)) is None:
            modes = current_autocasts(), torch.is_grad_enabled()
            kept = self.sites[site] = SiteCalls(model, *modes, _why_not(site, model))
        if any(map(is_a_cache, (*args, *kwargs.values()))):
            kept.left_alone = "it keeps a cache between calls"
        if kept.model is not model or kept.left_alone or kept.is_full:
            return False
        try:
            call = pack((args, kwargs))
            held = sum(it.nbytes for other, it in self.sites.items() if not other.trains)
            if fits := held + call.nbytes <= MOST_BYTES:
                kept.calls.append(call.map(copy_array))
                kept.rows, kept.nbytes = kept.rows + max(site.rows, 1), kept.nbytes + call.nbytes
            kept.is_full = not fits or (
                len(kept.calls) >= FEWEST_CALLS and kept.rows >= FEWEST_ROWS
            )
        except Exception:  # as for TorchScript's objects, or under torch.func
            kept.left_alone = "its inputs cannot be copied"
        return not (kept.is_full or kept.left_alone)


def _why_not(site: Site, model: Module) -> str:
    if site.train_mode:
        return "it is in train mode"
    hooks = (hook for module in model.modules() for hook in forward_hooks(module))
    functions = (getattr(hook, "func", hook) for hook in hooks)
    codes = (getattr(it, "__code__", None) or type(it).__call__.__code__ for it in functions)
    is_hooked = not all(is_installed(code.co_filename) for code in codes)
    return "it has hooks, which would be called again" if is_hooked else ""
