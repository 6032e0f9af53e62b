"""Validation's own seconds, without whatever else a program does."""

import re
from typing import NamedTuple

import numpy as np

from evalkit.diagnosis.ledger import LOOP_PHASES, NOT_VALIDATION, Ledger
from evalkit.timing.phases import DATA
from evalkit.timing.record import STANDARD_PHASES, Frame, Record, Rows

_AROUND_THE_LOOP = ("scorer-init", "compute")
_SCORING = re.compile(
    r"eval|valid|metric|scor|accura|comput|precision|recall|perplex|confusion|"
    r"(\b|_)(val|test|acc|f1|dice|m?iou|au(ro)?c|m?ap|bleu|rouge|[cw]er|loss|error|ndcg)(\b|_)",
    re.IGNORECASE,
)
_MORE_THAN_VALIDATION = re.compile(r"<module>|main|train|fit", re.IGNORECASE)


class OwnTime(NamedTuple):
    in_loop: float  # which grows with the data
    after: float  # which may or may not
    fixed: float
    left_out: float  # which the ledger has as validation, and may be other work

    @property
    def total(self) -> float:
        return self.in_loop + self.after + self.fixed


def own_time(ledger: Ledger) -> OwnTime:
    seconds, others = ledger.seconds, {it: _of_other_code(ledger, it) for it in _AROUND_THE_LOOP}
    in_loop = sum(seconds[it] for it in STANDARD_PHASES if it not in _AROUND_THE_LOOP)
    batches = ledger.record.batches
    if batches and 0 < len(batches.rows) == ledger.batches and not ledger.record.folded:
        timed = _during(batches.rows, ledger.spans_of(*STANDARD_PHASES, *NOT_VALIDATION))
        in_loop += max(
            0.0, float(np.sum(batches.rows["end"] - batches.rows["start"])) / 1e9 - timed
        )
        fetches = ledger.spans_of("data")
        fetches = fetches[np.isin(fetches["label"], [it.code for it in ledger.entries_in(DATA)])]
        in_loop -= float(fetches["own"].sum()) / 1e9 - _during(batches.rows, fetches)
    warm_up = min(in_loop, sum(map(ledger.warm_up, LOOP_PHASES)))
    before, after = (seconds[it] - others[it] for it in _AROUND_THE_LOOP)
    return OwnTime(in_loop - warm_up, after, before + warm_up, sum(others.values()))


def _during(batches: Rows, spans: Rows) -> float:
    """The seconds of the spans whose middle lies in a batch."""
    middles = (spans["start"] + spans["end"]) // 2
    at = np.searchsorted(batches["start"], middles, side="right") - 1
    return float(spans["own"][(at >= 0) & (middles <= batches["end"][at])].sum()) / 1e9


def _of_other_code(ledger: Ledger, phase: str) -> float:
    """The sampler puts all that follows a loop into `compute`, an upload as much as a metric."""
    guessed = sum(it.seconds for it in ledger.of(phase) if it.label.source == "sampled")
    own = _validating_frames(ledger.record)
    samples = (it for it in ledger.record.samples if it.phase == phase)
    return min(guessed, sum(it.seconds for it in samples if own.isdisjoint(it.stack)))


def _validating_frames(record: Record) -> set[int]:
    """In the function that calls the model, a known metric, or one that is named like one."""
    frames = record.frames
    around = {(frames[at].file, frames[at].function) for it in record.passes for at in it.stack}
    callers = {
        (frames[at].file, frames[at].function) for it in record.passes for at in it.stack[-2:]
    }

    def counts(frame: Frame) -> bool:
        place = frame.file, frame.function
        if place in around and _MORE_THAN_VALIDATION.search(frame.function.rpartition(".")[2]):
            return False
        name = frame.function.rpartition("<locals>.")[2]
        return bool(place in callers or frame.role or _SCORING.search(name))

    return {at for at, it in enumerate(frames) if counts(it)}
