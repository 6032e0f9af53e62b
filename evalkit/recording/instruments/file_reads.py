"""Notices files that are opened for reading more than once."""

import _io
import builtins
import bz2
import copy
import functools
import io
import lzma
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.base.patches import wrapped
from evalkit.recording.calls.readers import Read, read_by
from evalkit.recording.instrument import Draft, Instrument
from evalkit.timing.assemble import step_starts
from evalkit.timing.labels import printable
from evalkit.timing.record import Repeats, Stack

MAX_FILES = 50_000
_MOST_READS = 16  # different ones from a line, as a cache would keep all their results
_MOST_TIMED = 1000  # repeats for each line
# These modules keep their own reference to `open`. IPython's is the one that cells call.
_OPENERS = [(builtins, "open"), (io, "open"), (lzma, "_builtin_open"), (bz2, "_builtin_open")]
_IPYTHON = ("IPython.core.interactiveshell", "io_open")


class _Opener(functools.partial[Any]):
    def __reduce__(self) -> Any:
        """Code that is sent to another process gets the `open` that this one stands in for."""
        return copy.copy, (self.args[0],)


class FileReads(Instrument):
    """Wraps `open`. An audit hook would see more, but can never be removed."""

    measures = "files that are read more than once"
    needs_auto = True

    def start(self) -> None:
        self._stacks = self.context.stacks
        self._thread: int | None = threading.get_ident()
        self._opened: dict[str, dict[Stack, Stack]] = {}
        self._times: Counter[Stack] = Counter()
        self._again: Counter[Stack] = Counter()
        self._example: dict[Stack, str] = {}
        self._when: defaultdict[Stack, list[int]] = defaultdict(list)
        self._reads: defaultdict[Stack, set[tuple[Read, int] | None]] = defaultdict(set)
        self.undo.callback(setattr, self, "_thread", None)
        # Pickle finds a function by its module, and on Python 3.11 that is the patched `io`.
        self.undo.enter_context(wrapped(_io.open, "__module__", lambda _: "_io"))
        for owner, name in [*_OPENERS, (sys.modules.get(_IPYTHON[0]), _IPYTHON[1])]:
            if hasattr(owner, name):
                self.undo.enter_context(wrapped(owner, name, self._wrap))

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(original)(_Opener(self._open, original))

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        try:
            if threading.get_ident() == self._thread and self.working:
                name = getattr(file, "name", None)
                if isinstance(name, str | os.PathLike):
                    self._note(os.path.abspath(name), file.mode)
        except Exception as error:
            self.give_up(error)
        except BaseException:  # Ctrl-C, before the caller owns the file
            file.close()
            raise
        return file

    def _note(self, path: str, mode: str) -> None:
        if not mode.startswith("r") or "+" in mode:
            self._opened.pop(path, None)  # the next read finds something new
            return
        walk = self._stacks.walk(sys._getframe(2))
        if walk.role is not None or path.startswith(("/proc/", "/sys/", "/dev/")):
            return
        # To load a file once, a library may open it from several places: to sniff it, for its
        # header, for its data. Only the place that opened it first, for that line, is counted.
        line = self._stacks.down_to_the_user(walk.stack)
        if path not in self._opened and len(self._opened) >= MAX_FILES:
            return
        again = path in self._opened
        if self._opened.setdefault(path, {}).setdefault(line, walk.stack) == walk.stack:
            line = self._stacks.down_to_a_line(walk.stack)
            self._times[line] += 1
            self._again[line] += again
            if again:
                self._example[line] = path
                if self._again[line] <= _MOST_TIMED:
                    self._when[line].append(perf_counter_ns())
            if None not in (reads := self._reads[line]):
                reads.add(self._read(sys._getframe(2), path) if len(reads) < _MOST_READS else None)

    def _read(self, leaf: FrameType, path: str) -> tuple[Read, int] | None:
        """By the user's innermost function, with the time at which the file was last changed."""
        frames = reversed(self._stacks.chain(leaf))
        frame = next((it for it in frames if not self._stacks.function(it).library), None)
        if frame is None or (read := read_by(frame, path)) is None or not os.path.isfile(path):
            return None
        return read, os.stat(path).st_mtime_ns

    def _reader(self, line: Stack) -> str:
        """If one function makes all of the line's reads, mostly repeats, of files that stay."""
        reads = [it[0] for it in self._reads[line].copy() if it]
        is_steady = len(set(reads)) == len(self._reads[line]) <= self._times[line] / 2
        return reads[0].reader if is_steady and len({it.reader for it in reads}) == 1 else ""

    def snapshot(self, draft: Draft) -> None:
        if not self._example:
            return
        steps = np.append(np.sort(step_starts(draft.caller)), draft.end)
        for line, path in list(self._example.items()):
            opened, again = self._when[line][:], self._again[line]
            most = _until_the_next_step(opened, steps) if len(opened) == again else None
            times, reader = self._times[line], self._reader(line)
            draft.repeats.append(Repeats("file", line, printable(path), times, again, most, reader))


def _until_the_next_step(opened: list[int], steps: NDArray[np.int64]) -> float:
    """An upper bound on the reading time. Each read ends by the next fetch, model call or open."""
    next_step = steps[np.searchsorted(steps[:-1], opened)]
    ends = np.minimum(next_step, [*opened[1:], steps[-1]])
    return max(0.0, float((ends - opened).sum()) / 1e9)
