"""Runs a call that ran out of memory in pieces."""

import gc
from collections.abc import Hashable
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

_LONGEST = 600.0  # seconds that the call is taken to need, as none has ended


class Rescue(Split):
    name = "rescue"

    def for_good(self, device: str) -> str:
        return f"The whole batch ran out of memory. {super().for_good(device)}"


def rescued(
    live: Live, snapshot: Snapshot, entry: Entry, sizes: dict[Hashable, int]
) -> tuple[Any] | None:
    """There is no plain output to check it by. So for each kind of call, two sizes must agree."""
    size, live.seconds, _ = Pieces(live.inputs).rows, _LONGEST, live.content
    while size > 1:
        is_checked = size > sizes.get(live.kind, size)
        size = sizes[live.kind] if is_checked else (size + 1) // 2
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        try:
            with live.without_a_trace(snapshot, is_watched=not is_checked):
                output, seconds = live.timed([Rescue(size)])
                agrees = is_checked or _agrees(live, output, size, entry)
        except (Exception, HasEffects) as error:
            if is_out_of_memory(error):
                continue
            break
        if not agrees:
            break
        entry.keep(Rescue(size), live.device.type)
        entry.calls, sizes[live.kind], live.seconds = entry.calls + 1, size, seconds
        return (output,)
    entry.refuse("A call ran out of memory, and could not be split.")
    return None


def _agrees(live: Live, output: Any, size: int, entry: Entry) -> bool:
    other, _ = live.timed([Rescue(size // 2 or 1)])
    difference = outputs.difference(output, other)
    entry.checks, entry.difference = entry.checks + 1, max(entry.difference, difference)
    return difference <= FLOAT32 and not (live.has_other_inputs() or outputs.mixes_rows(live))
