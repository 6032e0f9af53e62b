"""The data behind the page's charts. Its size is bounded, however long the run was.

A short run is given exactly. A long one is summed over even stretches, and stays exact where
people zoom in: on the first batches, and around the slowest.
"""

from typing import Any

import numpy as np

from evalkit.base.text import shortened
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.hotspots import location
from evalkit.diagnosis.ledger import Ledger
from evalkit.report.per_batch import PerBatch
from evalkit.report.pictures.palette import colour, legend_entry
from evalkit.report.pictures.timeline import (
    IDLE,
    UNTIMED,
    LaneSpans,
    in_order,
    lanes_of,
    loop_window,
)
from evalkit.timing.record import UNACCOUNTED, Label, Record, Rows

SLOWEST = 5  # batches that are named
_PIECES = 100_000  # in the whole timeline
_STRETCHES = 2000
_MOST_LABELS, _MOST_PHASES, _MOST_BATCHES, _MOST_NODES = 200, 12, 5000, 5000
_RARE = Label("others")


def timeline(record: Record, batches: PerBatch) -> dict[str, Any]:
    lanes, notes = lanes_of(record)
    spans = record.spans.rows
    totals = np.bincount(spans["label"], spans["end"] - spans["start"], len(record.labels))
    common = [code for code in np.argsort(-totals)[:_MOST_LABELS].tolist() if totals[code]]
    labels = [*(record.labels[code] for code in common), _RARE, Label(UNACCOUNTED)]
    keys = np.full(len(record.labels), len(common))
    keys[common] = range(len(common))
    anchors = batches.rows["start"][[0, *batches.slowest(SLOWEST)] if len(batches.rows) else []]
    wall = max(round(record.wall * 1e9), 1)
    drawn = [_lane(it, keys, len(labels), wall, anchors, _PIECES // len(lanes)) for it in lanes]
    used = [labels[key] for key in sorted({key for lane in drawn for key in lane["keys"]})]
    if any(lane["summed"] for lane in drawn):
        notes.append(
            "This run is long, so the timeline shows each phase's share of a stretch of time. "
            "It is exact on the first batches, and around the slowest."
        )
    return {
        "wall": wall / 1e9,
        "loop": loop_window(record),
        "labels": [(_name(it), colour(it.phase, it.name), it.source == "sampled") for it in labels],
        "keys": keys.tolist(),  # each label's place in that list
        "lanes": drawn,
        "legend": in_order({legend_entry(i.phase, i.name): colour(i.phase, i.name) for i in used}),
        "notes": notes,
    }


def _name(label: Label) -> str:
    named = f"{label.phase}: {label.name}" if label.name else legend_entry(label.phase)
    return shortened(named, 80)


def _lane(
    lane: LaneSpans, keys: Rows, key_count: int, wall: int, anchors: Rows, budget: int
) -> dict[str, Any]:
    """Stretches of time as widths in nanoseconds, and pieces: a label's share of a stretch."""
    times = np.concatenate([[0, wall], lane.spans["start"], lane.spans["end"]]).clip(0, wall)
    edges = _distinct(times)
    kept = edges
    if summed := len(edges) > budget:
        count = min(_STRETCHES, budget // (2 * len(np.unique(keys[lane.spans["label"]])) + 2))
        exact = _around(np.searchsorted(edges, anchors), budget // (4 * SLOWEST + 4), len(edges))
        kept = _distinct(np.append(np.linspace(0, wall, count + 2).astype(int), edges[exact]))
        edges = _distinct(np.append(edges, kept))
    shown = lane.at((edges[:-1] + edges[1:]) // 2)
    busy, widths = shown != IDLE, np.diff(kept)
    key = np.append(keys[lane.spans["label"]], key_count - 1)[np.maximum(shown[busy], UNTIMED)]
    stretch = np.searchsorted(kept, edges[:-1][busy], side="right") - 1
    pieces, group = np.unique(stretch * key_count + key, return_inverse=True)
    stretch, key = np.divmod(pieces, key_count)
    shares = np.bincount(group, np.diff(edges)[busy], len(pieces)) / widths[stretch]
    return {
        "name": shortened(lane.lane.name, 48),
        "index": lane.index,
        "summed": summed,
        "widths": widths.tolist(),
        "steps": np.diff(stretch, prepend=0).tolist(),  # from one piece's stretch to the next's
        "keys": key.tolist(),
        "thousandths": np.rint(1000 * shares).astype(int).tolist(),
    }


def _distinct(times: Rows) -> Rows:
    """As np.unique, which is far slower on millions of nearly sorted integers."""
    times = np.sort(times, kind="stable")
    return times[np.append(True, times[1:] != times[:-1])]


def _around(centres: Rows, reach: int, length: int) -> Rows:
    return (centres[:, None] + np.arange(-reach, reach + 1)).ravel().clip(0, length - 1)


def batches(found: PerBatch) -> dict[str, Any] | None:
    """Groups of batches, with their mean seconds. In a short run, each batch is a group."""
    rows, count = found.rows, len(found.rows)
    if not count:
        return None
    firsts = np.arange(count)
    if count > _MOST_BATCHES:
        exact = _around(np.array([0, *found.slowest(SLOWEST)]), 200, count)
        firsts = np.union1d(np.linspace(0, count - 1, _STRETCHES).astype(int), exact)
    sizes = np.diff(firsts, append=count)
    lasts = firsts + sizes - 1

    def mean(values: Rows) -> list[float]:
        return [float(f"{it:.4g}") for it in np.add.reduceat(values, firsts) / sizes]

    passes, is_ahead = rows["validation"][firsts].tolist(), (found.fetched < rows["start"]).any()
    largest = sorted(found.phases, key=lambda phase: -found.phases[phase].sum())[:_MOST_PHASES]
    return {
        "sizes": sizes.tolist(),
        "numbers": found.numbers[firsts].tolist(),
        "passes": passes if any(passes) else None,
        "passNames": {it: shortened(found.pass_in_words(it), 60) for it in set(passes)},
        "fetched": (found.fetched[firsts] / 1e9).tolist() if is_ahead else None,
        "starts": (rows["start"][firsts] / 1e9).tolist(),
        "ends": (rows["end"][lasts] / 1e9).tolist(),
        "seconds": mean(found.seconds),
        "longest": np.maximum.reduceat(found.seconds, firsts).tolist(),
        "phases": [(shortened(it, 40), colour(it), mean(found.phases[it])) for it in largest],
        "rest": colour(UNACCOUNTED),
        "memory": [
            (name, np.maximum.reduceat(rows[column], firsts).tolist())
            for name, column in (("memory", "memory"), ("GPU memory", "device_memory"))
            if rows[column].any()
        ],
    }


def flame(ledger: Ledger) -> list[tuple[int, str, str, float, str]]:
    """The nodes of `tree()`, depth first: depth, name, place, seconds and colour."""
    nodes = [
        (
            depth,
            shortened(node.name, 80),
            shortened(location(node.file, node.line), 120) if node.file else "",
            round(node.seconds, 6),
            colour("data" if phase == call_tree.IN_WORKERS else phase),
        )
        for phase, root in call_tree.trees(ledger).items()
        for depth, node in root.walk()
    ]
    # No node is slower than its parent, so dropping the fastest leaves a tree.
    times = sorted((node[3] for node in nodes), reverse=True)
    least = times[_MOST_NODES] if len(times) > _MOST_NODES else 0.0
    return [node for node in nodes if node[3] > least]
