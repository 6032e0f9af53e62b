"""Stops a replayed call before it writes anything, as that could not be put back."""

import builtins
import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from evalkit.base.patches import instead

_WRITES = {"write", "writelines", "tofile", "imwrite", "send", "sendall", "sendto", "connect"}
_OF_THE_SYSTEM = {"open", "mkdir", "remove", "unlink", "rename", "replace", "system", "fork"}
_SAVERS = {("torch.serialization", "save"), ("subprocess", "__init__"), ("queue", "put")}


class HasEffects(BaseException):
    """It is no `Exception`, so that the model's own handlers let it pass."""


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """What a model prints or logs is dropped."""
    level, nowhere = logging.root.manager.disable, io.StringIO()
    with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        try:
            logging.disable()
            with instead(builtins, "open", _only_to_read), instead(io, "open", _only_to_read):
                yield
        finally:
            logging.disable(level)


def _only_to_read(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if not set(mode) <= set("rbt"):
        raise HasEffects
    return original(file, mode, *args, **kwargs)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Also sees files that are open already, and sockets. It is too slow for a timed call."""

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name, owner = function.__name__, getattr(function, "__self__", None)
            writes = name in _WRITES and not isinstance(owner, io.StringIO | io.BytesIO)
            if writes or (name in _OF_THE_SYSTEM and function.__module__ in ("posix", "nt")):
                raise HasEffects
        elif event == "call" and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SAVERS:
            raise HasEffects

    if sys.getprofile() is not None:  # another profiler's hook cannot always be put back
        yield
        return
    try:
        sys.setprofile(watch)
        yield
    finally:
        sys.setprofile(None)
