"""Which command and which commit a run came from."""

import functools
import re
import shlex
import subprocess
import sys
from pathlib import Path

from evalkit.base.text import shortened

_SECRET = r"(?:^|[-_.])(?:token|api[-_]?key|key|secret|password)"
_HIDDEN = "HIDDEN"


@functools.cache
def command() -> str:
    """Reports are shared, so the values of options such as --token are left out."""
    program, *arguments = sys.orig_argv or ["python"]
    if "ipykernel" in sys.modules:
        return "a notebook"
    shown = [Path(program).name]
    for before, word in zip(["", *arguments], arguments, strict=False):
        if before.startswith("-") and re.search(f"{_SECRET}$", before, re.IGNORECASE):
            shown.append(_HIDDEN)
        else:
            shown.append(re.sub(f"(?is)({_SECRET}=).*", rf"\1{_HIDDEN}", word))
    return shortened(re.sub(r"(?<=://)[^/@\s]+@", f"{_HIDDEN}@", shlex.join(shown)), 1000)


@functools.cache
def commit(folder: str) -> str:
    """Empty outside a git repository. It is asked once, as a process keeps the code it loaded."""
    asked = ["git", "-C", folder, "rev-parse", "--short=10", "HEAD"]
    try:
        done = subprocess.run(asked, capture_output=True, text=True, timeout=2, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
