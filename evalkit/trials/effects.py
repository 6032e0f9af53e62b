"""What a model call does besides giving its output, and that could not be put back."""

import builtins
import contextlib
import inspect
import io
import logging
import math
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any

from torch.nn import Module

from evalkit.base import clock
from evalkit.base.libraries import is_installed, within
from evalkit.base.patches import instead, wrapped
from evalkit.base.torch_private import forward_hooks, is_compiled
from evalkit.changes.places import Cells
from evalkit.changes.reach import names_in

_WRITES = {"write", "writelines", "tofile", "imwrite", "print"}
_OF_THE_SYSTEM = {"open", "mkdir", "remove", "unlink", "rename", "replace", "system", "fork"}
_OUTSIDE = ("_csv", "sqlite3", "_sqlite3", "socket", "_socket", "ssl", "_ssl", "mmap", "_queue")
# The program has ended, so a thread that a call waits for may never answer.
_IN_PYTHON = {
    *(("torch.serialization", "save"), ("subprocess", "__init__")),
    *(("queue", "put"), ("threading", "wait"), ("logging", "callHandlers")),
}
_COLLECTIVE = re.compile(r"_?(all_|broadcast|reduce|gather|scatter|i?send|i?recv|\w*barrier)")
_ON_RANKS = ("torch.distributed", "torch.nn.parallel", "deepspeed", "fairscale")


class HasEffects(BaseException):
    """It is no `Exception`, so that the model's own handlers let it pass."""


@contextlib.contextmanager
def noting(on_effect: Callable[[], None], files: set[str]) -> Iterator[None]:
    """Sees this thread print, log and open files, and does not slow it down."""
    thread = get_ident()

    def showing(original: Any, *args: Any, **kwargs: Any) -> Any:
        if get_ident() == thread:
            on_effect()
        return original(*args, **kwargs)

    def opening(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) <= set("rbt"):
            return showing(original, file, mode, *args, **kwargs)
        if get_ident() == thread and isinstance(file, str | os.PathLike):
            files.add(os.fspath(file))
        return original(file, mode, *args, **kwargs)

    with (
        instead(builtins, "print", showing),
        instead(builtins, "open", opening),
        instead(io, "open", opening),
        wrapped(logging.Logger, "handle", lambda it: lambda *args: showing(it, *args)),
    ):
        yield


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """What a model prints or logs is dropped, and it can open files only to read them."""
    level, nowhere, thread = logging.root.manager.disable, io.StringIO(), get_ident()

    def printing(original: Any, *args: Any, **kwargs: Any) -> None:
        if get_ident() != thread:
            original(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.enter_context(noting(stop, set()))
        undo.enter_context(contextlib.redirect_stdout(nowhere))
        undo.enter_context(contextlib.redirect_stderr(nowhere))
        undo.enter_context(instead(builtins, "print", printing))
        undo.callback(logging.disable, level)
        logging.disable()
        yield


def stop() -> None:
    raise HasEffects


@contextlib.contextmanager
def watched(on_effect: Callable[[], None] = stop, until: float = math.inf) -> Iterator[None]:
    """Also sees open files, databases, sockets and ranks. It is too slow for a timed call.

    A block that is still running at the time `until` counts as having effects.
    """

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name, owner = function.__name__, getattr(function, "__self__", None)
            writes = name in _WRITES and not isinstance(owner, io.StringIO | io.BytesIO)
            writes |= type(owner).__module__ in _OUTSIDE or function is pickle.dump
            if writes or (name in _OF_THE_SYSTEM and function.__module__ in ("posix", "nt")):
                on_effect()
        elif event == "call":
            home, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            talks = home.startswith("torch.distributed") and _COLLECTIVE.match(name)
            if talks or (home, name) in _IN_PYTHON or clock.now() > until:
                on_effect()

    if sys.getprofile() is not None:  # another profiler's hook cannot always be put back
        yield
        return
    try:
        sys.setprofile(watch)
        yield
    finally:
        sys.setprofile(None)


def why_only_once(model: Module) -> str:
    """What shows, without a call, that another one would not be harmless."""
    modules = list(model.modules())
    if any(map(is_compiled, modules)):
        return "it is compiled, and would be compiled again"
    kinds = {type(it) for it in (*modules, *model.parameters())}
    if any(within(base.__module__, _ON_RANKS) for it in kinds for base in it.__mro__):
        return "it runs on ranks, and could wait for another"
    codes = (getattr(_function_of(it), "__code__", None) for it in _hooks_of(model))
    is_hooked = not all(code and is_installed(code.co_filename) for code in codes)
    return "it has hooks, which would be called again" if is_hooked else ""


def state_of_hooks(model: Module) -> list[Any]:
    """Where a library's hooks may collect things: on themselves, in closures and in globals."""
    found: list[Any] = []
    for hook in _hooks_of(model):
        found.append(hook)
        if inspect.isfunction(function := _function_of(hook)):
            named = map(function.__globals__.get, names_in(function.__code__))
            found += [Cells(function.__closure__ or ()), *filter(_is_data, named)]
    return found


def _is_data(value: Any) -> bool:
    return not (callable(value) or inspect.ismodule(value))


def _hooks_of(model: Module) -> list[Any]:
    return [hook for module in model.modules() for hook in forward_hooks(module)]


def _function_of(hook: Any) -> Any:
    hook = getattr(hook, "func", hook)
    return getattr(hook, "__func__", hook) if inspect.isroutine(hook) else type(hook).__call__
