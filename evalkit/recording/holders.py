"""Estimates what the variables of the running functions hold, to find one that keeps growing."""

import inspect
import itertools
import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from evalkit.base.system.frames import variables_of
from evalkit.recording.stacks import Function, StackTable

_MOST_VALUES = 5000  # that one look reads
_ITEMS = 3  # that stand for a long collection


class Holder(NamedTuple):
    function: Function
    line: int  # that was running
    name: str
    nbytes: int
    on_device: bool


def holders_on(stacks: StackTable, leaf: FrameType) -> dict[Any, Holder]:
    """By function and name. The innermost functions come first, in case the budget runs out."""
    found, sizer = {}, _Sizer()
    for frame in reversed(stacks.chain(leaf)):
        function = stacks.function(frame)
        for name, value in _variables(frame):
            host, device = sizer.size(value, depth=5)
            if host + device:
                holder = Holder(
                    function, frame.f_lineno or 0, name, int(host + device), device > host
                )
                found[id(function.code), name] = holder
    return found


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    for name, value in variables_of(frame).items():
        if name == "self" and isinstance(attributes := getattr(value, "__dict__", None), dict):
            yield from ((f"self.{key}", it) for key, it in list(attributes.items()))
        elif name.isidentifier():
            yield name, value


class _Sizer:
    def __init__(self) -> None:
        self._tensor, self._left = sys.modules["torch"].Tensor, _MOST_VALUES

    def size(self, value: Any, depth: int) -> tuple[float, float]:
        """Bytes on the host and on a device. It runs none of the program's own code."""
        self._left -= 1
        kind = type(value)
        if issubclass(kind, self._tensor):
            nbytes = self._tensor.numel(value) * self._tensor.element_size(value)
            return (nbytes, 0) if value.is_cpu else (0, nbytes)
        if issubclass(kind, np.ndarray):
            return value.nbytes, 0
        if self._left < 0 or not depth or issubclass(kind, type | ModuleType):
            return 0, 0
        if issubclass(kind, list | tuple | deque):
            return self._sampled(value, len(value), depth)
        if issubclass(kind, dict):
            return self._sampled(dict.values(value), dict.__len__(value), depth)
        if issubclass(kind, int | float):
            return 32, 0
        attributes = inspect.getattr_static(value, "__dict__", None) and vars(value)
        return self.size(attributes, depth - 1) if isinstance(attributes, Mapping) else (0, 0)

    def _sampled(self, values: Any, count: int, depth: int) -> tuple[float, float]:
        sizes = [
            self.size(it, depth - 1)
            for it in itertools.islice(values, _ITEMS if count > 24 else 24)
        ]
        scale = count / max(len(sizes), 1)
        return sum(host for host, _ in sizes) * scale, sum(device for _, device in sizes) * scale


def line_that_fills(holder: Holder) -> int:
    """A line of its function that adds to the variable, or else the one that was running."""
    code, name = holder.function.code, re.escape(holder.name)
    fills = re.compile(rf"\b{name}\b.*(\.(append|extend|add|update)\b|\+=|\] *=[^=]|=.*\b{name}\b)")
    lines = sorted({line for _, _, line in code.co_lines() if line})
    matches = [it for it in lines if fills.search(linecache.getline(code.co_filename, it))]
    return min(matches, key=lambda line: abs(line - holder.line), default=holder.line)
