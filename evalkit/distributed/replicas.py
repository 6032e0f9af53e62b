"""Makes each rank's model give the outputs that rank 0's would."""

import contextlib
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from evalkit.base.errors import InputError
from evalkit.base.torch_private import swap_buffer, uncompiled
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.sharded_models import is_dtensor


def unwrapped(model: Any) -> Any:
    """The model inside DDP, whose forward would broadcast buffers and so hang on uneven ranks."""
    inner = uncompiled(model)
    return inner.module if isinstance(inner, DistributedDataParallel) else model


def use_buffers_of_rank_zero(model: Any, undo: contextlib.ExitStack) -> None:
    """BatchNorm's statistics differ between ranks. Each gets its own back from `undo`."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    buffers = ((m, name, b) for m in modules for name, b in m.named_buffers(recurse=False))
    own = [it for it in buffers if not is_dtensor(it[2])]
    theirs = Rounds(Mailbox.next("buffers")).broadcast([buffer for *_, buffer in own])
    if len(theirs) != len(own):
        raise InputError("The ranks hold different models. Give every rank the same one.")
    # Swapped and not written to, as a graph that training has kept may refer to them.
    for (module, name, buffer), value in zip(own, theirs, strict=True):
        undo.callback(swap_buffer, module, name, buffer)
        swap_buffer(module, name, value.to(buffer.device))
