"""Reads the words, parts of speech and features of a CoNLL-U treebank."""

import io
import re
from typing import NamedTuple

from evalkit.base.errors import InputError
from evalkit.base.system.files import StrPath, read_text
from evalkit.base.text import shortened

MAX_BYTES = 256 << 20
_NOT_A_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # a multiword token's range, or an empty node


class Token(NamedTuple):
    form: str
    tags: dict[str, str]  # "UPOS", and each feature by its name


Sentence = list[Token]


def read_conllu(path: StrPath, limit: int | None = None) -> list[Sentence]:
    """The first `limit` sentences of a file."""
    sentences: list[Sentence] = [[]]
    # Not splitlines(), which would also break at separators that a word may contain.
    for number, line in enumerate(io.StringIO(read_text(path, MAX_BYTES), newline=None), 1):
        line = line.strip("\ufeff \t\n\x1a")
        if not line and sentences[-1]:
            if len(sentences) == limit:
                break
            sentences.append([])
        elif line and not line.startswith("#"):
            try:
                token = _token(line)
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: {error}. Mend or remove it: '{shortened(line, 80)}'"
                ) from None
            if token is not None:
                sentences[-1].append(token)
    if not sentences[0]:
        raise InputError(f"{path} holds no sentences. Give a file in the CoNLL-U format.")
    return sentences if sentences[-1] else sentences[:-1]


def _token(line: str) -> Token | None:
    fields = line.split("\t")
    if len(fields) != 10:
        raise ValueError(
            f"a word needs 10 fields with tabs between them, and this has {len(fields)}"
        )
    if not fields[0].isdigit():
        if _NOT_A_WORD.fullmatch(fields[0]):
            return None
        raise ValueError("the first field must be the word's number")
    tags = {"UPOS": fields[3]}
    for feature in fields[5].split("|") if fields[5] not in ("_", "") else ():
        name, equals, value = feature.partition("=")
        if not (name and equals):
            raise ValueError("each feature must be written Name=Value")
        tags[name] = f"{tags[name]},{value}" if name in tags else value
    return Token(fields[1], tags)
