"""When each batch began and ended."""

from collections.abc import Callable

import numpy as np

from evalkit.diagnosis.ledger import OUTSIDE_THE_LOOP
from evalkit.recording.instrument import Draft
from evalkit.recording.passes import FoundPass
from evalkit.timing.labels import LABELS
from evalkit.timing.phases import Wait
from evalkit.timing.record import BATCH, PROFILER, SAMPLE_SECONDS, Label, Rows

_NEVER = 2**62
_SURE_NS = 2e9 * SAMPLE_SECONDS  # one sample says too little to move an edge


def batches_of(passes: list[FoundPass], spans: Rows) -> Rows:
    if not passes:
        return _timed_batches(spans)
    tables = []
    for number, found in enumerate(passes):
        rows, loader = np.zeros(len(found.starts), BATCH), found.loader
        rows["validation"], rows["samples"] = number, found.samples
        rows["start"], rows["end"] = found.starts, [*found.starts[1:].tolist(), found.end]
        if loader is not None and isinstance(size := loader.batch_size, int):
            left = (loader.samples or 2**60) - size * np.arange(len(rows))
            rows["samples"] = np.clip(left, 0, size)
        tables.append(rows)
    return np.concatenate(tables)


def widen(draft: Draft) -> None:
    """Where no fetch marks an edge of a batch, the spans around its model calls do.

    Most frameworks count their batches, and make no fetch after the last one.
    """
    batches, passes = draft.batches, draft.passes
    tables = [it for it in (draft.caller, draft.sampled) if it is not None]

    def times(column: str, is_wanted: Callable[[Label], bool]) -> Rows:
        wanted = np.array([is_wanted(it) for it in LABELS[:]], bool)
        found = [it[column][wanted[it["label"]]] for it in tables]
        return np.sort(np.concatenate([[0, _NEVER], *found]), kind="stable")

    if all(it.ends_with_a_fetch for it in passes):
        return
    outside = times("end", lambda it: it.phase in OUTSIDE_THE_LOOP and it != PROFILER)
    scoring = times("end", lambda it: it.phase in ("truth", "accumulate"))
    if draft.seen_in_a_loop is not None:
        scoring = np.sort(np.append(scoring, draft.seen_in_a_loop), kind="stable")
    loading = [times(it, _loads) for it in ("start", "end")]
    own_rows = np.split(batches, np.cumsum([len(it.starts) for it in passes])[:-1])
    followers, earliest = [*(it.start for it in passes[1:]), _NEVER], 0
    for found, rows, following in zip(passes, own_rows, followers, strict=True):
        if (unmarked := rows["start"] == found.calls[found.firsts, 0]).any():
            earliest = max(earliest, outside[np.searchsorted(outside, found.start) - 1])
            done = np.append(earliest, found.calls[found.firsts[1:] - 1, 1])
            starts = np.maximum(loading[0][np.searchsorted(loading[1], done, "right")], done)
            is_sure = unmarked & (rows["start"] - starts > _SURE_NS)
            rows["start"][is_sure] = starts[is_sure]
            rows["end"][:-1] = rows["start"][1:]
        if not found.ends_with_a_fetch:
            over = min(following, outside[np.searchsorted(outside, found.end, "right")])
            rows["end"][-1] = max(found.end, scoring[np.searchsorted(scoring, over) - 1])
        earliest = rows["end"][-1]


def _loads(label: Label) -> bool:
    """A DataLoader that does not feed the loop is no part of a batch."""
    is_data = label.phase == "data" and not label.name and label.source != "recognised"
    return is_data or label == Wait.empty.label


def _timed_batches(spans: Rows) -> Rows:
    """Without a torch module, each explicit `predict` is a batch. Only the first are listed."""
    spans = spans[: 2**17]  # or the table would take as much memory as the spans
    labels = np.ascontiguousarray(spans["label"])

    def of(column: str, *phases: str) -> Rows:
        wanted = np.array([it.phase in phases and it.source == "explicit" for it in LABELS[:]])
        return spans[column][wanted.take(labels)]

    calls = np.sort(of("start", "predict"), kind="stable")  # the quickest, if they are in order
    rows = np.zeros(len(calls), BATCH)
    if len(calls):
        fetches = np.append(np.sort(of("start", "data"), kind="stable"), _NEVER)
        rows["start"] = np.minimum(
            calls, fetches[np.searchsorted(fetches, np.append(0, calls[:-1]))]
        )
        rows["end"] = np.append(
            rows["start"][1:], of("end", "predict", "truth", "accumulate").max()
        )
    return rows
