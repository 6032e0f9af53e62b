"""Which command and which commit a run came from."""

import functools
import re
import shlex
import subprocess
import sys
from pathlib import PurePath

from evalkit.base.text import HIDDEN, is_short_number, shortened

_NOTEBOOK = "a notebook"
_WORD = r"[a-z]{1,20}(?:[A-Z][a-z]{2,20}){0,4}[0-9]{0,2}"
_NAME = rf"{_WORD}(?:[-_.]{_WORD}){{0,7}}"
_OPTION = re.compile(rf"-[A-Za-z]|--{_NAME}")
_SETTING = re.compile(rf"((?:--|\+{{0,2}}){_NAME})=([^=].*)", re.DOTALL)
# After these, even a short number, or what looks like an option, is the secret itself.
_TAKES_A_SECRET = re.compile(r"(?i)(token|key|secret|pass|password|passwd|pwd|pin|auth)$")
_PYTHON_TAKES_A_VALUE = re.compile(r"-[A-Za-z]*[XW]|--check-hash-based-pycs")


@functools.cache
def command() -> str:
    if "ipykernel" in sys.modules:
        return _NOTEBOOK
    return _harmless(sys.orig_argv or ["python"])


def harmless_command(text: str) -> str:
    """Only the program, the script's name, the names of options, and short numbers."""
    if text in ("", _NOTEBOOK):
        return text
    try:
        words = shlex.split(text)
    except ValueError:  # it was cut off inside a quotation
        words = re.split("['\"]", text)[0].split()[:-1]
    return _harmless(words) if words else ""


def _harmless(words: list[str]) -> str:
    names = _names_of_code(words)
    shown, before, has_options = [], "", True
    for at, word in enumerate(words):
        if at in names:
            name = PurePath(word).name
            shown.append(name if re.fullmatch(r"[\w.+-]+", name) else HIDDEN)
            has_options = True
        elif _OPTION.fullmatch(before) and _TAKES_A_SECRET.search(before):
            shown.append(HIDDEN)
        else:
            shown.append(_argument(word, has_options))
            has_options &= word != "--"
        before = word
    return shortened(" ".join(shown), 1000)


def _argument(word: str, has_options: bool) -> str:
    if word == "--" or is_short_number(word) or (has_options and _OPTION.fullmatch(word)):
        return word
    if setting := _SETTING.fullmatch(word):
        name, value = setting.groups()
        is_plain = is_short_number(value) and not _TAKES_A_SECRET.search(name)
        return f"{name}={value if is_plain else HIDDEN}"
    return HIDDEN


def _names_of_code(words: list[str]) -> set[int]:
    """Where the words name Python, its script or module, and the one that evalkit then runs."""
    found, at, in_evalkit = {0}, 1, False
    while at < len(words):
        word = words[at]
        if re.match(r"-[bBdEiIOPqsSuvx]*c|-$", word):  # the code itself follows
            break
        if module := re.fullmatch(r"-[bBdEiIOPqsSuvx]*m([\w.]*)", word):
            at += not module[1]
            found.add(at)
            if in_evalkit or (module[1] or "".join(words[at : at + 1])) != "evalkit.profile":
                break
            in_evalkit = True
        elif not word.startswith("-"):
            found.add(at)
            break
        elif in_evalkit and word == "--faster":
            following = "".join(words[at + 1 : at + 2])
            at += following == HIDDEN or following.endswith(".json")
        elif in_evalkit:
            at += "=" not in word and word not in ("--", "--trials", "--no-trials")
        elif _PYTHON_TAKES_A_VALUE.fullmatch(word):
            at += 1
        at += 1
    return found


@functools.cache
def commit(folder: str) -> str:
    """Empty outside a git repository. It is asked once, as a process keeps the code it loaded."""
    asked = ["git", "-C", folder, "rev-parse", "--short=10", "HEAD"]
    try:
        done = subprocess.run(asked, capture_output=True, text=True, timeout=2, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
