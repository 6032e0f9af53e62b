"""The lanes as a bounded number of boxes, however many spans there are."""

import itertools
from typing import NamedTuple

import numpy as np

from evalkit.base.text import shortened
from evalkit.diagnosis.ledger import other_lanes
from evalkit.report.palette import colour, legend_entry
from evalkit.timing.record import CALLER, STANDARD_PHASES, Record

STEPS = 1500  # moments at which each lane is looked at
MOST_LANES = 40


class Box(NamedTuple):
    start: float
    length: float
    colour: str


class Strip(NamedTuple):
    name: str
    boxes: list[Box]


class Timeline(NamedTuple):
    wall: float
    strips: list[Strip]
    legend: dict[str, str]
    note: str


def timeline(record: Record) -> Timeline:
    rows, wall = record.spans.rows, record.wall or 1e-9
    step = wall / STEPS
    moments = (np.arange(STEPS) + 0.5) * step * 1e9
    sampled = np.array([label.source == "sampled" for label in record.labels], bool)
    lanes = [CALLER, *other_lanes(record)]
    strips, legend = [], {}
    for lane in lanes[:MOST_LANES]:
        spans = rows[slice(*np.searchsorted(rows["lane"], [lane, lane + 1]))]
        layers = np.where(sampled[spans["label"]], -1, spans["depth"])  # estimates lie beneath
        shown = np.full(STEPS, -1)
        for layer in np.unique(layers):
            members = np.flatnonzero(layers == layer)
            latest = members[np.searchsorted(spans["start"][members], moments, side="right") - 1]
            covers = (spans["start"][latest] <= moments) & (moments < spans["end"][latest])
            shown[covers] = latest[covers]
        edges = [0, *(np.flatnonzero(np.diff(shown)) + 1).tolist(), STEPS]
        boxes: list[Box] = []
        for first, last in itertools.pairwise(edges):
            if shown[first] >= 0:
                label = record.labels[spans["label"][shown[first]]]
                fill = legend[legend_entry(label.phase, label.name)] = colour(
                    label.phase, label.name
                )
                # A hairline between long spans lets batches be counted.
                gap = 2 if last - first > 20 and label.source != "sampled" else 0
                boxes.append(Box(first * step, (last - first - gap) * step, fill))
        if lane == CALLER or sum(box.length for box in boxes) > 0.002 * wall:  # else it looks empty
            strips.append(Strip(shortened(record.lanes[lane].name, 24), _joined(boxes, step)))
    order = {phase: at for at, phase in enumerate(STANDARD_PHASES)}
    legend = dict(
        sorted(legend.items(), key=lambda item: order.get(item[0].split(":")[0], len(order)))
    )
    notes = [f"{len(lanes) - MOST_LANES} more lanes are not drawn."] * (len(lanes) > MOST_LANES)
    if len(rows) > STEPS * len(lanes):
        notes.append(
            f"Each lane is looked at every {step * 1e3:.2g} ms, so shorter spans may not show."
        )
    return Timeline(wall, strips, {shortened(k, 28): v for k, v in legend.items()}, " ".join(notes))


def _joined(boxes: list[Box], step: float) -> list[Box]:
    joined: list[Box] = []
    for box in boxes:
        last = joined[-1] if joined else None
        if last and last.colour == box.colour and box.start - last.start - last.length < step / 2:
            joined[-1] = last._replace(length=box.start + box.length - last.start)
        else:
            joined.append(box)
    return joined
