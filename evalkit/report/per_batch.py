"""The figures of each batch."""

from typing import NamedTuple

import numpy as np

from evalkit.diagnosis.ledger import NOT_VALIDATION, Ledger
from evalkit.timing.record import BATCH, CALLER, Rows


class PerBatch(NamedTuple):
    rows: Rows
    numbers: Rows  # within its validation pass, from 0
    seconds: Rows
    phases: dict[str, Rows]

    def slowest(self, count: int) -> list[int]:
        return np.argsort(-self.seconds, kind="stable")[:count].tolist()


def per_batch(ledger: Ledger) -> PerBatch:
    rows = ledger.record.batches.rows if ledger.record.batches else np.zeros(0, BATCH)
    starts, ends, passes = (np.ascontiguousarray(rows[it]) for it in ("start", "end", "validation"))
    phases = {}
    for phase in ledger.lane_seconds(CALLER) if len(rows) else ():
        spans = ledger.spans_of(phase)
        middles = (spans["start"] + spans["end"]) // 2
        at = np.maximum(np.searchsorted(starts, middles, side="right") - 1, 0)
        inside = (starts[at] <= middles) & (middles <= ends[at])
        if inside.any() and phase not in NOT_VALIDATION:
            phases[phase] = np.bincount(at[inside], spans["own"][inside], len(rows)) / 1e9
    numbers = np.arange(len(rows)) - np.searchsorted(passes, passes)
    return PerBatch(rows, numbers, (ends - starts) / 1e9, phases)
