"""Reads the values around the lines that the sampler keeps finding, and around model calls."""

from collections import Counter
from threading import get_ident
from types import FrameType
from typing import Any

from evalkit.diagnosis.ledger import NOT_VALIDATION
from evalkit.recording.instrument import Draft, Instrument
from evalkit.recording.loop_log import Site
from evalkit.recording.options import values, visits
from evalkit.recording.options.named import Named
from evalkit.recording.options.tracing import (
    Reading,
    Tracer,
)
from evalkit.timing.record import Option, Stack

_READ_AT = (2, 8, 64)  # samples of a line. A value that changes from one to the next is no option.
_LEAST_SHARE = 0.03  # of the validation, for a line's source to be looked at


class Options(Instrument):
    measures = "the options that control slow work"
    needs_auto, goes_last = True, True

    def start(self) -> None:
        self._stacks = self.context.stacks
        self._samples: Counter[tuple[int, int]] = Counter()
        self._due: set[tuple[int, int]] = set()
        self._readings: dict[tuple[int, int], Reading] = {}
        self._named = Named()
        self._variables: dict[Site, dict[str, str]] = {}
        self._is_reading = False
        self.undo.enter_context(visits.visiting(self._visit))
        self.context.on_stack.append(self._count)
        self.context.on_site.append(self._meet)

    def _count(self, stack: Stack) -> None:
        """On the sampler's thread."""
        points = (self._stacks.points[it] for it in stack)
        lines = {(id(it.function.code), it.line) for it in points if it.function.is_telling}
        self._samples.update(lines)
        self._due.update(it for it in lines if self._samples[it] in _READ_AT)
        if self.working and not self._due.isdisjoint(lines):
            visits.ask_for_a_visit()

    def _visit(self, leaf: FrameType) -> None:
        if self.working and not self._is_reading and get_ident() == self.context.log.thread:
            try:
                self._is_reading = True
                for frame in self._stacks.chain(leaf):
                    if (id(frame.f_code), frame.f_lineno) in self._due:
                        self._read(frame)
            except RecursionError:  # the program is near its limit, and may stay below it
                pass
            except Exception as error:
                self.give_up(error)
            finally:
                self._is_reading = False

    def _read(self, frame: FrameType) -> None:
        line, now = (id(frame.f_code), frame.f_lineno), values.values_named_in(frame)
        self._due.discard(line)
        before = self._readings.get(line, now)
        self._readings[line] = {
            path: it for path, it in before.items() if _is_same(it, now.get(path))
        }

    def _meet(self, site: Site, leaf: FrameType, model: Any, things: dict[int, str]) -> None:
        """At the first call from a place. `things` are what a fix may name, by their ids."""
        with self.guarded():
            frames = [it for it in self._stacks.chain(leaf) if self._stacks.function(it).is_telling]
            for frame in frames if self.working else ():
                if (id(frame.f_code), frame.f_lineno) not in self._readings:
                    self._read(frame)
                self._named.note(id(frame.f_code), frame, self._stacks.function(frame))
            self._named.note_model(site, model)
            own = [it for it in frames if not self._stacks.function(it).library]
            self._variables[site] = _variables(things, own)

    def snapshot(self, draft: Draft) -> None:
        validating = {it for found in draft.passes for it in set(found.calls[:, 2].tolist())}
        sites = [it for it in self.context.log.sites[:] if it.index in validating]
        samples = [it for it in draft.fields.get("samples", ()) if it.phase not in NOT_VALIDATION]
        spent: Counter[Stack] = Counter()
        for sample in samples:
            for depth in range(len(sample.stack)):
                spent[sample.stack[: depth + 1]] += sample.seconds
        least = _LEAST_SHARE * sum(it.seconds for it in samples)
        hot = [stack for stack, seconds in spent.items() if seconds >= least]
        hot += [it.stack[: at + 1] for it in sites for at in range(len(it.stack))] if hot else ()
        tracer, found = Tracer(self._stacks, dict(self._readings)), list[Option]()
        for stack in dict.fromkeys(hot):
            if self._stacks.points[stack[-1]].function.is_telling:
                found += [*tracer.options_at(stack), *tracer.callback_at(stack)]
        found = [self._named.holder_of(it) for it in found]
        codes = (id(self._stacks.points[at].function.code) for it in sites for at in it.stack)
        found += self._named.options([*codes, *sites])
        draft.fields["options"] = tuple(dict.fromkeys(found))
        if busiest := max(sites, key=lambda it: it.nanoseconds, default=None):
            draft.fields["variables"] = self._variables.get(busiest, {})


def _is_same(before: values.Value, now: values.Value | None) -> bool:
    return now is not None and (before.plain is now.plain or before.plain == now.plain)


def _variables(things: dict[int, str], frames: list[FrameType]) -> dict[str, str]:
    """The outermost function that can name a thing does so, as that is where it is set up."""
    found = (values.paths_to(things, it).items() for it in reversed(frames))
    return {role: ".".join(path) for paths in found for role, path in paths}
