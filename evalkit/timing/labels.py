"""Labels as small integers, so that recording a span stores numbers only."""

import sys

from evalkit.base.system.interrupts import Lock
from evalkit.timing.record import Label

LABELS: list[Label] = []
_codes: dict[Label, int] = {}
_lock = Lock()


def code_of(label: Label) -> int:
    """The index of `label` in `LABELS`. It means nothing in another process."""
    if label not in _codes:
        with _lock:
            if label not in _codes:
                LABELS.append(label)
                _codes[label] = len(LABELS) - 1
    return _codes[label]


def printable(text: str) -> str:
    """`text` without lone surrogates, which file names can hold and UTF-8 cannot."""
    return text.encode("utf-8", "backslashreplace").decode()


def display_name(filename: str) -> str:
    """A notebook cell's name in place of its temporary file's."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    cell = shell.compile.format_code_name(filename) if shell else None
    return printable(" ".join(cell) if cell else filename)
