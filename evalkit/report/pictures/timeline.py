"""What each lane was doing at any moment, and the lanes as a bounded number of boxes."""

import itertools
from typing import NamedTuple

import numpy as np

from evalkit.base.text import shortened
from evalkit.diagnosis.ledger import LOOP_PHASES, other_lanes
from evalkit.report.pictures.palette import colour, legend_entry
from evalkit.timing.record import (
    CALLER,
    SAMPLE_SECONDS,
    STANDARD_PHASES,
    UNACCOUNTED,
    Label,
    Record,
    Rows,
)

STEPS = 1500  # moments at which each lane is looked at
MOST_LANES = 40
IDLE, UNTIMED = -2, -1  # in place of a span's index


class Box(NamedTuple):
    start: float
    length: float
    colour: str


class Strip(NamedTuple):
    name: str
    boxes: list[Box]


class Timeline(NamedTuple):
    start: float
    end: float
    strips: list[Strip]
    legend: dict[str, str]
    note: str


class LaneSpans:
    def __init__(self, record: Record, lane: int) -> None:
        rows = record.spans.rows
        self._record, self.index, self.lane = record, lane, record.lanes[lane]
        self.spans = rows[slice(*np.searchsorted(rows["lane"], [lane, lane + 1]))]
        self._is_caller = lane == CALLER

    def at(self, moments: Rows) -> Rows:
        """The innermost span at each moment. A loop's thread is never idle between its spans."""
        spans, shown = self.spans, np.full(len(moments), UNTIMED if self._is_caller else IDLE)
        if self.lane.kind == "rank" and len(spans):
            shown[(spans["start"][0] <= moments) & (moments < spans["end"].max())] = UNTIMED
        sampled = np.array([label.source == "sampled" for label in self._record.labels], bool)
        layers = np.where(sampled[spans["label"]], -1, spans["depth"])  # estimates lie beneath
        for layer in np.unique(layers):
            members = np.flatnonzero(layers == layer)
            starts, ends = spans["start"][members], spans["end"][members]
            latest = np.searchsorted(starts, moments, side="right") - 1
            covers = (latest >= 0) & (moments < ends[latest])
            shown[covers] = members[latest[covers]]
        if len(estimates := np.flatnonzero(layers == -1)):
            self._fill_between_samples(shown, moments, estimates)
        return shown

    def _fill_between_samples(self, shown: Rows, moments: Rows, estimates: Rows) -> None:
        """A sample also stands for the moments around it, which the ledger gives to its phase."""
        gaps, spans = np.flatnonzero(shown == UNTIMED), self.spans[estimates]
        after = np.searchsorted(spans["start"], moments[gaps]).clip(max=len(spans) - 1)
        sides = np.stack([(after - 1).clip(0), after])
        away = np.maximum(
            spans["start"][sides] - moments[gaps], moments[gaps] - spans["end"][sides]
        )
        near = away.min(0) < 2e9 * SAMPLE_SECONDS
        shown[gaps[near]] = estimates[np.where(away[0] < away[1], *sides)[near]]

    def label(self, span: int) -> Label:
        if span == UNTIMED:
            return Label(UNACCOUNTED, source="sampled")
        return self._record.labels[self.spans["label"][span]]

    def is_worth_drawing(self) -> bool:
        return self._is_caller or self.spans["own"].sum() > 0.002e9 * self._record.wall


def lanes_of(record: Record) -> tuple[list[LaneSpans], list[str]]:
    """The lanes to draw, and notes on what is left out."""
    every = (LaneSpans(record, lane) for lane in (CALLER, *other_lanes(record)))
    lanes = [lane for lane in every if lane.is_worth_drawing()]
    hidden = len(lanes) - MOST_LANES
    notes = [f"{hidden} more lanes are not drawn."] if hidden > 0 else []
    if record.folded:
        notes.append("Spans that were too short to keep are drawn as untimed code.")
    return lanes[:MOST_LANES], notes


def loop_window(record: Record) -> tuple[float, float] | None:
    """The seconds of the longest validation pass, where that is a small part of the run."""
    batches, spans = record.batches.rows if record.batches else None, record.spans.rows
    if batches is not None and len(batches) and batches["validation"][-1] > 0:
        passes = np.unique(batches["validation"], return_inverse=True)[1]
        loop = batches[passes == np.bincount(passes, batches["end"] - batches["start"]).argmax()]
    else:
        loop = spans[
            np.array([it.phase in LOOP_PHASES for it in record.labels], bool)[spans["label"]]
        ]
    if not len(loop):
        return None
    start, end = float(loop["start"].min()) / 1e9, float(loop["end"].max()) / 1e9
    margin = 0.02 * (end - start)
    if not 0 < end - start < 0.6 * record.wall:
        return None
    return max(0.0, start - margin), end + margin


def timeline(record: Record, window: tuple[float, float] | None = None) -> Timeline:
    start, end = window or (0.0, record.wall or 1e-9)
    step = (end - start) / STEPS
    moments = (start + (np.arange(STEPS) + 0.5) * step) * 1e9
    (lanes, notes), strips, legend = lanes_of(record), [], {}
    for lane in lanes:
        shown = lane.at(moments)
        edges = [0, *(np.flatnonzero(np.diff(shown)) + 1).tolist(), STEPS]
        boxes: list[Box] = []
        for first, last in itertools.pairwise(edges):
            if shown[first] != IDLE:
                label = lane.label(shown[first])
                fill = colour(label.phase, label.name)
                legend[legend_entry(label.phase, label.name)] = fill
                # A hairline between long spans lets batches be counted.
                gap = 2 if last - first > 20 and label.source != "sampled" else 0
                boxes.append(Box(start + first * step, (last - first - gap) * step, fill))
        strips.append(Strip(shortened(lane.lane.name, 24), _joined(boxes, step)))
    if len(record.spans.rows) > STEPS * len(lanes):
        notes.append(
            f"Each lane is looked at every {step * 1e3:.2g} ms, so shorter spans may not show."
        )
    return Timeline(start, end, strips, in_order(legend), " ".join(notes))


def in_order(legend: dict[str, str]) -> dict[str, str]:
    order = {phase: at for at, phase in enumerate(STANDARD_PHASES)}
    entries = sorted(legend.items(), key=lambda item: order.get(item[0].split(":")[0], len(order)))
    return {shortened(name, 28): fill for name, fill in entries}


def _joined(boxes: list[Box], step: float) -> list[Box]:
    joined: list[Box] = []
    for box in boxes:
        last = joined[-1] if joined else None
        if last and last.colour == box.colour and box.start - last.start - last.length < step / 2:
            joined[-1] = last._replace(length=box.start + box.length - last.start)
        else:
            joined.append(box)
    return joined
