"""The spans of one lane, as they are recorded. This is the hot path."""

import struct
from collections import Counter
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, Protocol

import numpy as np

from evalkit.timing.record import SPAN, Rows

MAX_SPANS = 2**20  # per lane; past it, the shortest half is folded into totals
_KEEP_FIRST = 1000  # never folded, as they hold the set-up and the warm-up
_BRIEF_NS = 100_000
_pack = struct.Struct("@iiinnn").pack  # "n" has 64 bits too, and is packed faster than "q"

# An open span is the list [code, start, nested nanoseconds, probe's token].
CODE, START, NESTED = range(3)


class Probe(Protocol):
    """A measurement that costs too much to take around every tiny span."""

    working: bool

    def begin_span(self, code: int) -> Any:
        """Anything but None is passed to `end_span`."""

    def end_span(self, code: int, token: Any, nanoseconds: int, /) -> None: ...

    def give_up(self, error: Exception) -> None: ...


class Probes:
    """The probes around one track's spans. A label whose last span was brief is passed over."""

    def __init__(self) -> None:
        self.always = False
        self.flags: dict[str, Any] = {"": False}
        self.flag = ""
        self._probes: list[Probe] = []

    def add(self, probe: Probe) -> None:
        self._probes.append(probe)

    def also_brief_spans_while(self, flags: dict[str, Any], flag: str) -> None:
        self.flags, self.flag = flags, flag

    def begin(self, code: int) -> list[tuple[Probe, Any]]:
        tokens = []
        for probe in self._probes:
            try:
                if probe.working and (token := probe.begin_span(code)) is not None:
                    tokens.append((probe, token))
            except Exception as error:
                probe.give_up(error)
        return tokens

    def end(self, code: int, tokens: list[tuple[Probe, Any]], nanoseconds: int) -> None:
        for probe, token in tokens:
            try:
                probe.end_span(code, token, nanoseconds)
            except Exception as error:
                probe.give_up(error)


class Track:
    """Written by one thread. The sampler may read `stack` from another."""

    def __init__(self, lane: int, probes: Probes | None = None) -> None:
        self.lane = lane
        self.stack: list[list[Any]] = [[-1, perf_counter_ns(), 0, None]]  # the root never closes
        self.revise: Callable[[Rows], None] | None = None  # may relabel rows before they are read
        self.folded_count: Counter[int] = Counter()
        self.folded_ns: Counter[int] = Counter()
        self._probes = probes
        self._brief: set[int] = set()
        self._log = bytearray()
        self._limit = MAX_SPANS * SPAN.itemsize

    def enter(self, code: int) -> None:
        probes = self._probes
        if probes is None or (code in self._brief and not probes.flags[probes.flag]):
            self.stack.append([code, perf_counter_ns(), 0, None])
        else:
            token = probes.begin(code)
            self.stack.append([code, perf_counter_ns(), 0, token])

    def exit(self, code: int) -> None:
        end = perf_counter_ns()
        stack = self.stack
        depth = len(stack) - 2
        top, start, nested, token = stack[depth + 1]  # a negative index takes a slower path
        if top != code:
            self._exit_beneath(code, end)
            return
        took = end - start
        stack[depth][NESTED] += took
        stack.pop()
        log = self._log
        log += _pack(self.lane, code, depth, start, end, took - nested)
        if token is not None or took > _BRIEF_NS:
            self._probed(code, token, took)
        if len(log) >= self._limit:
            self._fold()

    def add(self, code: int, start: int, end: int, own: int, depth: int = 0) -> None:
        """Record a span that was timed elsewhere."""
        self._log += _pack(self.lane, code, depth, start, end, own)
        if len(self._log) >= self._limit:
            self._fold()

    def rows(self, now: int | None = None) -> Rows:
        """The finished spans, and with `now` the open ones too, as if they ended then."""
        stack, rows = [list(entry) for entry in self.stack], np.frombuffer(self._log[:], SPAN)
        if now is not None and len(stack) > 1:
            ends = [min(entry[START], now) for entry in stack[2:]] + [now]
            cut = [
                (self.lane, code, depth, start, now, max(0, end - start - nested))
                for depth, ((code, start, nested, _), end) in enumerate(
                    zip(stack[1:], ends, strict=True)
                )
                if start <= now
            ]
            rows = np.concatenate([rows, np.array(cut, SPAN)])
        if self.revise is not None:
            self.revise(rows)
        return rows

    def clear(self) -> None:
        self._log = bytearray()

    def _probed(self, code: int, token: Any, took: int) -> None:
        if token is not None and self._probes is not None:
            self._probes.end(code, token, took)
        if took > _BRIEF_NS or self._probes is None or self._probes.always:
            self._brief.discard(code)
        else:
            self._brief.add(code)

    def _exit_beneath(self, code: int, end: int) -> None:
        """Close a span that is not the innermost, as a suspended generator's can be."""
        stack = self.stack
        for at in range(len(stack) - 2, 0, -1):
            if stack[at][CODE] == code:
                _, start, nested, token = stack[at]
                alone = stack[at + 1][START] - start
                stack[at - 1][NESTED] += alone
                del stack[at]
                self.add(code, start, end, alone - nested, at - 1)
                self._probed(code, token, end - start)
                return
        # It was entered before recording began, so there is nothing to close.

    def _fold(self) -> None:
        rows = self.rows()
        lengths = (rows["end"] - rows["start"])[_KEEP_FIRST:]
        half = len(lengths) // 2
        shortest = _KEEP_FIRST + np.argpartition(lengths, half)[:half]
        labels = rows["label"][shortest]
        counts, sums = np.bincount(labels), np.bincount(labels, rows["own"][shortest])
        for code in np.flatnonzero(counts).tolist():
            self.folded_count[code] += int(counts[code])
            self.folded_ns[code] += int(sums[code])
        self._log = bytearray(np.delete(rows, shortest).data)
