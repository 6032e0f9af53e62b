"""The notebook view and the stand-alone page: static HTML, with the timeline as an image."""

import base64
import functools
import math

import jinja2

from evalkit.report.overview import page_of
from evalkit.report.table import Page
from evalkit.report.timeline import Timeline, timeline
from evalkit.timing.record import Record

_WIDTH, _LETTER = 900, 7  # pixels


@functools.cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("evalkit.report")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(name)


def render(page: Page, heading: str = "", picture: str = "") -> str:
    tables = [table.without_empty_columns() for table in page.tables]
    return _template("fragment.html").render(
        page=page, tables=tables, heading=heading, picture=picture
    )


def fragment(record: Record, heading: str = "") -> str:
    page, lanes = page_of(record), timeline(record)
    if lanes.note:
        page = page._replace(footnotes=[lanes.note, *page.footnotes])
    picture = base64.b64encode(_svg(lanes).encode()).decode() if lanes.legend else ""
    return render(page, heading, picture)


def page(record: Record) -> str:
    return _template("page.html").render(body=fragment(record))


def _svg(lanes: Timeline) -> str:
    left = 14 + _LETTER * max(len(strip.name) for strip in lanes.strips)
    pitch = 26 if len(lanes.strips) <= 6 else 18
    bottom = pitch * len(lanes.strips)
    keys, x, y = [], left, bottom + 38
    for name, fill in list(lanes.legend.items())[:24]:
        length = 30 + _LETTER * len(name)
        if x + length > _WIDTH:
            x, y = left, y + 18
        keys.append((x, y, name, fill))
        x += length
    return _template("timeline.svg").render(
        width=_WIDTH,
        height=y + 6,
        left=left,
        bottom=bottom,
        pitch=pitch,
        scale=(_WIDTH - left - 24) / lanes.wall,
        ticks=_ticks(lanes.wall),
        strips=lanes.strips,
        keys=keys,
    )


def _ticks(wall: float) -> list[tuple[float, str]]:
    power = 10 ** math.floor(math.log10(wall / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if wall / (power * factor) <= 8)
    unit, per_second = ("s", 1) if wall >= 0.5 else ("ms", 1000)
    return [(n * step, f"{n * step * per_second:g} {unit}") for n in range(int(wall / step) + 1)]
