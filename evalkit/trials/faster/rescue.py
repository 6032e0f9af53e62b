"""Runs a call that ran out of memory in pieces."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from evalkit.base.errors import is_out_of_memory
from evalkit.changes.catalog.split import Split
from evalkit.changes.pieces import Pieces
from evalkit.trials.agreement import FLOAT32
from evalkit.trials.effects import HasEffects
from evalkit.trials.faster import outputs
from evalkit.trials.faster.calls import Live
from evalkit.trials.faster.ledger import Entry
from evalkit.trials.faster.snapshot import Snapshot


class Rescue(Split):
    name = "rescue"

    def for_good(self, device: str) -> str:
        return f"The whole batch ran out of memory. {super().for_good(device)}"


def rescued(live: Live, snapshot: Snapshot, entry_of: Callable[[Any], Entry]) -> tuple[Any] | None:
    """There is no plain output to check it by. So pieces of two sizes have to agree."""
    size, entry = Pieces(live.inputs).rows, entry_of(Rescue)
    live.seconds = 600.0  # for the limit on a run that is watched
    while size > 1:
        size = (size + 1) // 2
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        try:
            with live.without_a_trace(snapshot, is_watched=True):
                output, seconds = live.timed([Rescue(size)], live.copied())
                other, _ = live.timed([Rescue(size // 2 or 1)], live.copied())
                difference, mixes = outputs.difference(output, other), outputs.mixes_rows(live)
        except (Exception, HasEffects) as error:
            if is_out_of_memory(error):
                continue
            break
        entry.checks, entry.difference = entry.checks + 1, max(entry.difference, difference)
        if mixes or difference > FLOAT32:
            break
        entry.keep(Rescue(size), live.device.type)
        entry.calls, live.seconds = entry.calls + 1, seconds
        return (output,)
    live.seconds = 0.0
    entry.refuse("A call ran out of memory, and could not be split.")
    return None
