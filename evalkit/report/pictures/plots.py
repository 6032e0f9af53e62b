"""The matplotlib views. Users' names are drawn as they are, and never as mathematics."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from evalkit.base.checks import require
from evalkit.base.text import seconds, shortened
from evalkit.diagnosis.ledger import Ledger
from evalkit.report.pictures.palette import colour
from evalkit.report.pictures.timeline import timeline as lanes_of
from evalkit.timing.record import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None", height: float, width: float = 8.0) -> "Axes":
    if ax is None:
        ax = require("matplotlib.pyplot").subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def name_rows(ax: "Axes", names: Iterable[str], width: int = 32) -> None:
    labels = [shortened(name, width) for name in names]
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def legend(ax: "Axes", handles: list[Any], names: Iterable[str]) -> None:
    if handles:
        box = ax.legend(
            handles,
            [f" {n}" for n in names],
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
        for text in box.get_texts():
            text.set_parse_math(False)


def ledger(record: Record, ax: "Axes | None") -> "Axes":
    rows = Ledger(record).rows[:20]
    ax = axes(ax, 1.1 + 0.36 * len(rows))
    positions, colours = range(len(rows)), [colour(row.phase) for row in rows]
    bars = ax.barh(positions, [row.seconds for row in rows], color=colours, height=0.7)
    ax.bar_label(bars, [f"{seconds(row.seconds)} ({row.share:.0%})" for row in rows], padding=4)
    if any(row.warm_up > 0.01 * record.wall for row in rows):
        warm = [row.warm_up for row in rows]
        hatched = ax.barh(
            positions, warm, height=0.7, fill=False, hatch="////", linewidth=0, edgecolor="white"
        )
        hatched.set_label("warm-up")
        ax.set_xlabel("seconds (hatched: warm-up of the first batch)")
    else:
        ax.set_xlabel("seconds")
    name_rows(ax, (row.phase for row in rows))
    ax.set_xlim(0, 1.25 * rows[0].seconds or 1)
    ax.set_title(f"Where {seconds(record.wall)} went on the calling thread", loc="left")
    return ax


def timeline(record: Record, ax: "Axes | None") -> "Axes":
    lanes = lanes_of(record)
    ax = axes(ax, max(1.2 + 0.34 * len(lanes.strips), 0.6 + 0.24 * len(lanes.legend)), 9.0)
    for at, strip in enumerate(lanes.strips):
        extents = [(box.start, box.length) for box in strip.boxes]
        colours = [box.colour for box in strip.boxes]
        ax.broken_barh(extents, (at - 0.4, 0.8), facecolors=colours, linewidth=0, antialiased=False)
    name_rows(ax, (strip.name for strip in lanes.strips))
    ax.set_xlim(lanes.start, lanes.end)
    ax.set_xlabel(f"seconds. {lanes.note}" if lanes.note else "seconds")
    ax.set_title("Who did what, and when", loc="left")
    keys = dict(list(lanes.legend.items())[:16])
    patch = require("matplotlib.patches").Patch
    legend(ax, [patch(color=fill) for fill in keys.values()], keys)
    return ax
