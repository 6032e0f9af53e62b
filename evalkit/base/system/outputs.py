"""The kinds of file that evalkit writes. Each may replace only a file of its own kind."""

import re

import msgspec

_PAGE = rb"<!doctype html>\s*<html lang=.en.>(\s*<meta [^>]*>)*\s*<title>evalkit %b</title>"
_BEGINNINGS = {
    "profile": rb'\{\s*"format":\s*"evalkit-profile"',
    "result": rb'\{\s*"format":\s*"evalkit-result"',
    "settings file": rb'\{\s*"format":\s*"evalkit-settings"',
    "profile's page": _PAGE % b"profile",
    "result's page": _PAGE % b"result",
    "comparison's page": _PAGE % b"comparison",
    "ranking's page": _PAGE % b"ranking",
    "gate's report": rb"<!-- evalkit gate -->",
    "trace": rb'\{"displayTimeUnit":"ms","traceEvents":\[\{"ph":"M","pid":1,"tid":1,',
}
HEAD_BYTES = 2048


def kind_of(head: bytes) -> str | None:
    """By a file's first bytes, as evalkit writes them."""
    return next((it for it, start in _BEGINNINGS.items() if re.match(rb"\s*" + start, head)), None)


class _Envelope(msgspec.Struct):
    format: str = ""


def kind_of_edited(data: bytes) -> str | None:
    """Another program may have sorted the keys of a profile or a result."""
    if kind := kind_of(data[:HEAD_BYTES]):
        return kind
    try:
        name = msgspec.json.decode(data, type=_Envelope).format
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    return name.removeprefix("evalkit-") if name in ("evalkit-profile", "evalkit-result") else None
