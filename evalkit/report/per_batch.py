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
    fetched: Rows  # when its fetch began, which is before its start if the loader reads ahead
    pass_names: list[str]

    def slowest(self, count: int) -> list[int]:
        return np.argsort(-self.seconds, kind="stable")[:count].tolist()

    def pass_in_words(self, number: int) -> str:
        name = self.pass_names[number] if 0 <= number < len(self.pass_names) else ""
        return f"pass {number} ({name})" if name else f"pass {number}"


def per_batch(ledger: Ledger) -> PerBatch:
    record = ledger.record
    rows = record.batches.rows if record.batches else np.zeros(0, BATCH)
    starts, ends, passes = (np.ascontiguousarray(rows[it]) for it in ("start", "end", "validation"))
    lengths, fetched, phases = ends - starts, starts.copy(), {}
    ahead = np.isin(passes, [at for at, it in enumerate(record.passes) if it.reads_ahead])
    for phase in ledger.lane_seconds(CALLER) if len(rows) else ():
        spans = ledger.spans_of(phase)
        middles = (spans["start"] + spans["end"]) // 2
        at = np.maximum(np.searchsorted(starts, middles, side="right") - 1, 0)
        at[(middles < starts[at]) | (ends[at] < middles)] = -1
        if phase == "data" and ahead.any():
            is_exact = np.array([it.source != "sampled" for it in record.labels])
            fetches = np.flatnonzero(is_exact[spans["label"]])
            at[fetches] = _move(spans[fetches], at[fetches], rows, ahead, lengths, fetched)
        if (inside := at >= 0).any() and phase not in NOT_VALIDATION:
            phases[phase] = np.bincount(at[inside], spans["own"][inside], len(rows)) / 1e9
    numbers = np.arange(len(rows)) - np.searchsorted(passes, passes)
    names = [it.name for it in record.passes]
    return PerBatch(rows, numbers, lengths / 1e9, phases, fetched, names)


def _move(
    fetches: Rows, during: Rows, rows: Rows, ahead: Rows, lengths: Rows, fetched: Rows
) -> Rows:
    """The batch of each fetch, or -1. Its time moves there, from the batch it was made during."""
    is_first = np.diff(rows["validation"], prepend=-1, append=-1) != 0
    early, owners = (during >= 0) & ahead[during], during.copy()
    owners[early] = np.where(is_first[during[early] + 1], -1, during[early] + 1)
    since = np.maximum(fetches["start"], rows["start"][during])
    np.subtract.at(lengths, during[early], (fetches["end"] - since)[early])
    for first in np.flatnonzero(is_first[:-1] & ahead):
        before = np.searchsorted(fetches["start"], rows["start"][first]) - 1
        if before >= 0 and owners[before] < 0:
            owners[before] = first
    moved = (owners != during) & (owners >= 0)
    np.add.at(lengths, owners[moved], (fetches["end"] - fetches["start"])[moved])
    np.minimum.at(fetched, owners[moved], fetches["start"][moved])
    return owners
