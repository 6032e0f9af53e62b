"""Python source without its strings, comments and long numbers, any of which may be a secret.

Tokens that are known to be code are copied. So whatever cannot be read is left out too.
"""

import contextlib
import functools
import io
import itertools
import keyword
import tokenize
from collections.abc import Iterator
from tokenize import ERRORTOKEN, NAME, NUMBER, OP, STRING, TokenInfo

from evalkit.base.text import is_short_number

LEFT_OUT = "..."
_STRING = f'"{LEFT_OUT}"'


@functools.lru_cache(maxsize=64)
def bare_lines(source: str) -> tuple[str, ...]:
    """One for each line of `source`, which must not begin inside a string."""
    lines = source.split("\n")
    bare, ends = [""] * len(lines), [0] * len(lines)
    for (row, start), (last_row, end), text in _pieces(source):
        gap = lines[row - 1][ends[row - 1] : start]
        bare[row - 1] += (gap if gap.isspace() else "") + text
        ends[last_row - 1] = end
    return tuple(bare)


def bare_line(line: str) -> str:
    """Of a line that ran, but whose file is not at hand. It may lie inside a string.

    Code can only run there in an f-string's braces, or after the closing quotes.
    """
    tokens = list(_tokens(line))
    words = [it.type in (NAME, NUMBER) and not keyword.iskeyword(it.string) for it in tokens]
    is_prose = any(a and b for a, b in itertools.pairwise(words)) or not {"(", "["} & set(line)
    is_cut_off = any(it.type == ERRORTOKEN for it in tokens)
    if is_prose or is_cut_off or any(mark in line for mark in ("{", "}", '"""', "'''", "\\")):
        return ""
    return bare_lines(line)[0] if line.count('"') % 2 == line.count("'") % 2 == 0 else ""


def _tokens(source: str) -> Iterator[TokenInfo]:
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        yield from tokenize.generate_tokens(io.StringIO(source).readline)


def _pieces(source: str) -> Iterator[tuple[tuple[int, int], tuple[int, int], str]]:
    """Where each piece of code starts and ends, and what stands for it."""
    opened: list[tuple[int, int]] = []  # since Python 3.12, an f-string is many tokens
    for token in _tokens(source):
        kind = tokenize.tok_name[token.type]
        if token.type == ERRORTOKEN:
            return
        if kind.endswith("STRING_START"):
            opened.append(token.start)
        elif kind.endswith("STRING_END"):
            start = opened.pop()
            if not opened:
                yield start, token.end, _STRING
        elif opened:
            continue
        elif token.type == STRING:
            yield token.start, token.end, _STRING
            if _has_nested_quotes(token.string):
                return
        elif token.type == NUMBER and not is_short_number(token.string.replace("_", "")):
            yield token.start, token.end, LEFT_OUT
        elif token.type in (NAME, NUMBER, OP):
            yield token.start, token.end, token.string


def _has_nested_quotes(string: str) -> bool:
    """Python 3.11 takes a later release's f"{row["key"]}" for two strings around a name."""
    return "f" in string[:2].lower().split('"')[0].split("'")[0] and (
        string.count("{") > string.count("}") and "{{" not in string
    )
