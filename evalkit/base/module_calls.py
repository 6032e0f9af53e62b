"""Stands in for the calls of torch modules, in code that cannot be edited."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch.nn import Module

from evalkit.base import torch_private
from evalkit.base.patches import wrapped


class Gate:
    """`ours(module, run, args, kwargs)` stands in for this thread's calls while it `is_open`.

    Global module hooks make torch.compile warn and recompile. So this is a class attribute that
    every eager call consults, and that the compiler never looks at.
    """

    def __init__(self) -> None:
        self.is_open = True
        self._thread, self._process = threading.get_ident(), os.getpid()

    @property
    def is_here(self) -> bool:
        """Whether this is the thread that made it."""
        return threading.get_ident() == self._thread and os.getpid() == self._process

    @contextlib.contextmanager
    def leading_to(self, ours: Callable[..., Any]) -> Iterator[None]:
        owner, name, plain_call = torch_private.module_call_hook()
        (is_tracing, _), is_compiling = (
            torch_private.capture_checks(),
            torch_private.compiler_check(),
        )
        gate, thread = self, self._thread

        def wrap(outer: Any) -> Any:  # `outer` is a hook that was there before, or None
            def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
                run = (outer and outer.__get__(module)) or plain_call(module)
                if is_compiling() or os.getpid() != self._process:
                    return run(*args, **kwargs)
                return ours(module, run, args, kwargs)

            class Hook:
                def __get__(self, module: Module | None, kind: Any = None) -> Any:
                    if module is None:
                        return self
                    if gate.is_open and threading.get_ident() == thread and not is_tracing():
                        return MethodType(call, module)
                    return outer and outer.__get__(module)

            torch_private.never_compile(call, Hook.__get__, inside=False)
            return Hook()

        with wrapped(owner, name, wrap):
            yield
