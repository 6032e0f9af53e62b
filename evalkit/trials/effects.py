"""Stops a replayed call before it writes anything, as that could not be put back."""

import builtins
import contextlib
import io
import logging
import pickle
import sys
from collections.abc import Iterator
from threading import get_ident
from types import FrameType
from typing import Any

from evalkit.base.patches import instead

_WRITES = {"write", "writelines", "tofile", "imwrite"}
_OF_THE_SYSTEM = {"open", "mkdir", "remove", "unlink", "rename", "replace", "system", "fork"}
_OUTSIDE = ("_csv", "sqlite3", "_sqlite3", "socket", "_socket", "ssl", "_ssl", "mmap", "_queue")
# The program has ended, so a thread that a call waits for may never answer.
_IN_PYTHON = {
    *(("torch.serialization", "save"), ("subprocess", "__init__")),
    *(("queue", "put"), ("threading", "wait")),
}


class HasEffects(BaseException):
    """It is no `Exception`, so that the model's own handlers let it pass."""


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """What a model prints or logs is dropped, and it can open files only to read them."""
    level, nowhere, thread = logging.root.manager.disable, io.StringIO(), get_ident()

    def opening(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if get_ident() == thread and not set(mode) <= set("rbt"):
            raise HasEffects
        return original(file, mode, *args, **kwargs)

    def printing(original: Any, *args: Any, **kwargs: Any) -> None:
        if get_ident() != thread:
            original(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.enter_context(contextlib.redirect_stdout(nowhere))
        undo.enter_context(contextlib.redirect_stderr(nowhere))
        undo.enter_context(instead(builtins, "print", printing))
        undo.enter_context(instead(builtins, "open", opening))
        undo.enter_context(instead(io, "open", opening))
        undo.callback(logging.disable, level)
        logging.disable()
        yield


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Also sees open files, databases and sockets. It is too slow for a timed call."""

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name, owner = function.__name__, getattr(function, "__self__", None)
            writes = name in _WRITES and not isinstance(owner, io.StringIO | io.BytesIO)
            writes |= type(owner).__module__ in _OUTSIDE or function is pickle.dump
            if writes or (name in _OF_THE_SYSTEM and function.__module__ in ("posix", "nt")):
                raise HasEffects
        elif (
            event == "call"
            and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _IN_PYTHON
        ):
            raise HasEffects

    if sys.getprofile() is not None:  # another profiler's hook cannot always be put back
        yield
        return
    try:
        sys.setprofile(watch)
        yield
    finally:
        sys.setprofile(None)
