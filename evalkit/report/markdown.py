"""A page as GitHub's Markdown. Names are code, so that none becomes a link, a mention or markup."""

import re

from evalkit.report.table import Cell, Page, Table

_PLAIN = re.compile(r"[-+(]?[0-9A-Za-z' ]*(\.[0-9]+)?(e[-+][0-9]+)?%?\)?[.,:]?")


def render(page: Page) -> str:
    parts = [f"**{_text(page.verdict)}**", *map(_table, page.tables)]
    parts += [_text(it) for it in (page.remark, *page.footnotes) if it]
    return "\n\n".join(parts) + "\n"


def _table(whole: Table) -> str:
    table = whole.without_empty_columns()
    rule = ["---:" if kind == "r" else "---" for kind in table.kinds]
    rows = [[*map(_text, table.columns)], rule, *([*map(_cell, row)] for row in table.rows)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{_text(table.title)}\n\n{lines}" if table.title else lines


def _cell(cell: Cell) -> str:
    return _text(cell).replace("|", "\\|") if isinstance(cell, str) else ""


def _text(text: str) -> str:
    return " ".join(word if _PLAIN.fullmatch(word) else _code(word) for word in text.split())


def _code(word: str) -> str:
    if ending := re.fullmatch(r"(.+)([.,:])", word):
        return _code(ending[1]) + ending[2]
    fence = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
    return f"{fence} {word} {fence}" if "`" in word else f"`{word}`"
