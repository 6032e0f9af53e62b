"""The terminal view. Every cell is a `Text`, so that nothing of the user's is read as markup."""

import contextlib
import io
import random
import shutil

from evalkit.report.overview import page_of
from evalkit.report.table import Bar, Page, Table
from evalkit.timing.record import Record

with contextlib.ExitStack() as _undo:
    _undo.callback(random.setstate, random.getstate())  # rich draws a number as it is imported
    from rich.console import Console, ConsoleOptions, RenderResult
    from rich.console import Group as Group
    from rich.table import Table as Grid
    from rich.text import Text

_BAR_WIDTH = 20
_HEAT = ((0.4, "bold red"), (0.15, "dark_orange"), (0.05, "yellow"))


class Rendering:
    def __init__(self, page: Page, heading: str = "") -> None:
        self._page, self._heading = page, heading

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        page, bars = self._page, console.is_terminal and not options.ascii_only
        if self._heading:
            yield Text(self._heading)
        if console.is_terminal:
            yield Text(page.verdict, "bold")
        else:  # on one line, for grep
            yield Text(page.verdict, no_wrap=True, overflow="ignore")
        for table in page.tables:
            yield Text(f"\n{table.title}" if table.title else "", "bold")
            yield _grid(table, bars)
        if page.advice:
            yield Text("\nFindings", "bold")
            grid = Grid.grid(padding=(0, 2))
            grid.add_column(justify="right", no_wrap=True)
            grid.add_column(overflow="fold")
            for gain, message in page.advice:
                grid.add_row(Text(gain, "bold"), Text(message))
            yield grid
        if page.remark:
            yield Text(f"\n{page.remark}")
        if page.footnotes:
            yield Text("\n" + " ".join(page.footnotes), "dim")


def _grid(table: Table, bars: bool) -> Grid:
    def cell(value: str | Bar) -> Text:
        if isinstance(value, Bar):
            return Text("█" * round(min(value.share, 1) * _BAR_WIDTH), value.colour)
        return Text(value.replace("\xa0", " "))

    rows = [[c if bars or isinstance(c, str) else "" for c in row] for row in table.rows]
    table = table._replace(rows=rows).without_empty_columns()
    grid = Grid(box=None, pad_edge=False, header_style="dim")
    for at, (name, kind) in enumerate(zip(table.columns, table.kinds, strict=True)):
        narrow = max(len(cell(row[at])) for row in table.rows) <= 26
        justify = "right" if kind == "r" else "left"
        grid.add_column(Text(name), justify=justify, no_wrap=narrow, overflow="fold")  # type: ignore[arg-type]
    for at, row in enumerate(table.rows):
        heat = table.heat[at] if table.heat else 0.0
        grid.add_row(*map(cell, row), style=next((s for least, s in _HEAT if heat >= least), None))
    return grid


def profile(record: Record, heading: str = "") -> Rendering:
    return Rendering(page_of(record), heading)


def plain(rendering: Rendering) -> str:
    file = io.StringIO()
    width = max(shutil.get_terminal_size((110, 24)).columns, 100)
    console = Console(
        file=file, width=width, force_terminal=False, force_jupyter=False, color_system=None
    )
    console.print(rendering, crop=False)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
