"""The stretch of the timeline that a `Place` stands for."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evalkit.diagnosis.places import Place
from evalkit.report.per_batch import PerBatch
from evalkit.timing.record import SAMPLE_SECONDS, UNACCOUNTED, Record, Sample


class Stretch(NamedTuple):
    start: float
    end: float
    lane: int | None = None  # to pick out, or else all
    labels: list[int] | None = None  # the same. Untimed code has none.


class Places:
    def __init__(self, record: Record, batches: PerBatch) -> None:
        self._record, self._batches = record, batches

    def stretch_of(self, place: Place) -> Stretch | None:
        if (at := place.batch) is not None:
            return Stretch(self._batches.fetched[at] / 1e9, self._batches.rows["end"][at] / 1e9)
        return self._of_a_line(place) if place.line else self._of_spans(place)

    def _of_spans(self, place: Place) -> Stretch | None:
        if place.phase == UNACCOUNTED:
            return Stretch(0.0, self._record.wall, place.lane, [])
        labels = [
            code
            for code, it in enumerate(self._record.labels)
            if place.phase in (None, it.phase) and (not place.names or it.name in place.names)
        ]
        rows = self._record.spans.rows
        own = (rows["lane"] == place.lane) & np.isin(rows["label"], labels)
        if not own.any():
            return None
        start, end = rows["start"][own].min() / 1e9, rows["end"][own].max() / 1e9
        return Stretch(start, end, place.lane, labels if place.phase else None)

    def _of_a_line(self, place: Place) -> Stretch | None:
        """Its main phase, from the first sample that saw the line to the last."""
        samples = [it for it in self._by_line[place.line] if place.phase in (None, it.phase)]
        spent: Counter[str] = Counter()
        for sample in samples:
            spent[sample.phase] += sample.seconds  # type: ignore[assignment]
        phase = max(spent, key=spent.__getitem__, default=place.phase)
        whole = self._of_spans(Place(phase)) if phase else None
        seen = [time for it in samples if it.phase == phase for time in it.seen or ()]
        if whole is None or not seen:  # an older profile has no times
            return whole
        return whole._replace(start=max(min(seen) - SAMPLE_SECONDS, 0.0), end=max(seen))

    @cached_property
    def _by_line(self) -> defaultdict[tuple[str, int] | None, list[Sample]]:
        found: defaultdict[tuple[str, int] | None, list[Sample]] = defaultdict(list)
        lines = [(it.file, it.line) for it in self._record.frames]
        # A model call that is too quick for the sampler has a place all the same.
        calls = (Sample(it.stack, "predict", 0.0) for it in self._record.model_calls)
        for sample in (*self._record.samples, *calls):
            for line in {lines[at] for at in sample.stack}:
                found[line].append(sample)
        return found
