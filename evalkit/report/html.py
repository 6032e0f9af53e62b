"""The notebook view: static HTML, with the timeline as an image."""

import base64
import functools
import math

import jinja2

from evalkit.report.overview import page_of
from evalkit.report.pictures.timeline import Timeline, loop_window, timeline
from evalkit.report.redaction import redacted
from evalkit.report.table import Page
from evalkit.timing.record import Record

_MOST_TICKS = 5  # that fit on a phone


@functools.cache
def templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("evalkit.report")
    found = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    found.filters["as_image"] = _as_image
    found.filters["share"] = "{:.2%}".format
    found.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return found


def render(page: Page, heading: str = "", timelines: dict[str, Timeline] | None = None) -> str:
    tables = [table.without_empty_columns() for table in page.tables]
    template = templates().get_template("fragment.html")
    return template.render(page=page, tables=tables, heading=heading, **pictures(timelines or {}))


def fragment(record: Record, heading: str = "") -> str:
    record = redacted(record)  # it is saved with the notebook
    page, drawn = page_of(record, says_why_no_fix=True), timelines_of(record)
    notes = [it.note for it in drawn.values() if it.note][:1]
    return render(page._replace(footnotes=[*notes, *page.footnotes]), heading, drawn)


def timelines_of(record: Record) -> dict[str, Timeline]:
    """The whole run, and the loop by itself if it would be too small to see."""
    if not len(record.spans.rows):
        return {}
    drawn = {"Timeline": timeline(record)}
    if window := loop_window(record):
        drawn["The validation loop, enlarged"] = timeline(record, window)
    return drawn


def pictures(timelines: dict[str, Timeline]) -> dict[str, object]:
    """The variables of pictures.html."""
    template = templates().get_template("timeline.svg")
    drawn = []
    for title, lanes in timelines.items():
        pitch = 36 if len(lanes.strips) <= 6 else 26
        height = pitch * len(lanes.strips) + 22
        svg = template.render(lanes=lanes, pitch=pitch, height=height, ticks=_ticks(lanes))
        drawn.append((title, svg, height))
    legend = {name: fill for it in timelines.values() for name, fill in it.legend.items()}
    return {"pictures": drawn, "legend": list(legend.items())[:24]}


def _as_image(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _ticks(lanes: Timeline) -> list[tuple[float, str]]:
    """Each as a percentage of the width, and a label."""
    length = lanes.end - lanes.start
    power = 10 ** math.floor(math.log10(length / _MOST_TICKS))
    step = next(power * it for it in (1, 2, 5, 10, 20) if length / (power * it) <= _MOST_TICKS)
    unit, per_second = ("s", 1) if lanes.end >= 0.5 else ("ms", 1000)
    times = [n * step for n in range(math.ceil(lanes.start / step), int(lanes.end / step) + 1)]
    labels = [f"{it * per_second:.12g} {unit}" for it in times]
    stride = 1 if max(map(len, labels)) <= 6 else 2  # long ones need twice the room
    ticks = [
        (100 * (it - lanes.start) / length, label) for it, label in zip(times, labels, strict=True)
    ]
    return ticks[::stride]
