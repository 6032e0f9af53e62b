"""Gives a stack sample its phase, from where it falls in a validation pass.

    scorer-init | data  predict  accumulate | data  predict  accumulate | ... | compute

Within the loop, code that comes before the model call is `data`, and the rest is `accumulate`.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.base.libraries import COLLECTIVES, within
from evalkit.recording import roles
from evalkit.recording.loop_log import LoopLog
from evalkit.recording.passes import FoundPass, Loop, Shapes
from evalkit.recording.training import TrainingClock
from evalkit.timing.phases import Wait
from evalkit.timing.record import PROFILER, START_UP, TRAINING, UNACCOUNTED, Label, Stack

_TRAINING = Label(TRAINING, source="sampled")
_WAITING = Label("wait", Wait.ranks.label.name, "sampled")
_OUR_LOOP = ("evalkit.evaluation.loop",)


class Positions:
    def __init__(
        self,
        passes: list[FoundPass],
        shapes: Shapes,
        log: LoopLog,
        training: TrainingClock,
        is_script: bool,
    ) -> None:
        self._shapes, self._training, self._is_script = shapes, training, is_script
        self._passes = passes
        self._training_sites = [site.stack for site in log.sites[:] if site.trains][:8]
        # Passes of one loop share their answers.
        kinds = {(it.loop, it.site): None for it in passes}
        self._kinds = list(kinds)
        numbers = {kind: number for number, kind in enumerate(kinds)}
        self._kind_of = np.array([*(numbers[it.loop, it.site] for it in passes), -1])

    def situations(self, times: NDArray[Any]) -> NDArray[Any]:
        """A row for each time, which is all that `label` needs to know about it."""
        starts = np.array([*(it.start for it in self._passes), 2**62], np.int64)
        ends = np.array([*(it.end for it in self._passes), -1], np.int64)
        last = np.searchsorted(starts, times, side="right") - 1
        count = self._training.count_before
        previous = np.where(count(ends[last]) == count(times), self._kind_of[last], -1)
        following = np.where(count(starts[last + 1]) == count(times), self._kind_of[last + 1], -1)
        begun = (last >= 0) | (count(times) > 0)
        flags = (times <= ends[last]) + 2 * begun + 4 * self._training.covers(times)
        return np.stack([previous, following, flags], 1)

    def in_a_pass(self, times: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.situations(times)[:, 2] & 1, bool)

    def is_in_a_loop(self, stack: Stack, previous: int) -> bool:
        """That of the last pass to begin, which goes on after its last model call."""
        return previous >= 0 and self._shapes.inside(stack, self._kinds[previous][0])

    def label(self, stack: Stack, previous: int, following: int, flags: int) -> Label:
        label = self._by_position(stack, previous, following, flags)
        is_validation = label not in (_TRAINING, START_UP) and label.phase != "predict"
        last = self._shapes.points[stack[-1]].function.module if stack else ""
        return _WAITING if is_validation and last == COLLECTIVES else label

    def _by_position(self, stack: Stack, previous: int, following: int, flags: int) -> Label:
        during, begun, trains = flags & 1, bool(flags & 2), flags & 4
        if trains:
            return _TRAINING
        near = [self._kinds[kind] for kind in (previous, following) if kind >= 0]
        for loop, site in near:
            if during or self._shapes.inside(stack, loop):
                return self._in_the_loop(stack, loop, site)
        if not self._passes:
            return self._without_a_pass(stack, begun)
        if not near:
            return self._not_validation(stack, begun)
        site = max((site for _, site in near), key=lambda it: self._shapes.parting(stack, it))
        before = previous < 0 or (following >= 0 and self._shapes.comes_before(stack, site))
        loop, site = self._kinds[following if before else previous]
        return self._around_the_loop(stack, loop, site, before, begun)

    def _role(self, frames: Iterable[int]) -> Label | None:
        """A metric's role wins over a model's, since a model's method may update metrics."""
        frames, points = list(frames), self._shapes.points
        for index in frames:
            role = points[index].role
            if role and role.phase != "predict" and self._shapes.code(index) not in self._on_sites:
                return role
        draws = (it for it in frames if self._shapes.code(it) not in self._on_sites)
        if drawing := tuple(it for it in draws if points[it].function.draws):
            return _sampled("accumulate", self._called(drawing))
        return _sampled("predict") if any(map(self._shapes.is_model, frames)) else None

    @functools.cached_property
    def _on_sites(self) -> set[int]:
        """The functions that lead to a model call. An `Evaluator` among them is no metric."""
        stacks = [*(site for _, site in self._kinds), *self._training_sites]
        return {self._shapes.code(index) for stack in stacks for index in stack}

    def _in_the_loop(self, stack: Stack, loop: Loop | None, site: Stack) -> Label:
        shapes, inside = self._shapes, self._shapes.inside(stack, loop)
        parting = shapes.parting(stack, site)
        below = len(loop.callers) + 1 if loop and inside else parting + 1 if loop else 0
        role = self._role(stack[below:])
        if role is not None:
            keeps = role.phase in ("predict", "scorer-init") or not inside
            return role if keeps else _sampled("accumulate", role.name)
        if shapes.comes_before(stack, site):
            return _sampled("data")
        return _sampled("accumulate", self._called(stack[parting + 1 :]))

    def _around_the_loop(
        self, stack: Stack, loop: Loop | None, site: Stack, before: bool, begun: bool
    ) -> Label:
        shapes = self._shapes
        parting = shapes.parting(stack, site)
        below = stack[parting + 1 :]
        functions = [shapes.points[index].function for index in below]
        if not begun and any(shapes.models.loads(it.module, it.code) for it in functions):
            return START_UP
        if not self._belongs(stack, parting, loop, site, before, begun):
            return self._not_validation(below, begun)
        if self._training_sites and any(roles.saves(it.code) for it in functions):
            return _TRAINING
        role = self._role(below)
        if role is not None and role.phase in ("predict", "scorer-init"):
            return role
        if role is None and within(shapes.points[site[parting]].function.module, _OUR_LOOP):
            return PROFILER
        name = role.name if role else "" if before else self._called(below)
        return _sampled("scorer-init" if before else "compute", name)

    def _belongs(
        self, stack: Stack, parting: int, loop: Loop | None, site: Stack, before: bool, begun: bool
    ) -> bool:
        """Whether code outside the loop is part of the validation."""
        shapes, depth = self._shapes, len(loop.callers) if loop else len(site) - 1
        for trains in self._training_sites:
            shared = shapes.parting(site, trains)
            if parting <= shared:
                its_loop = shapes.batch_loop([trains], ())
                if parting < max(shared, shapes.parting(stack, trains)) or shapes.inside(
                    stack, its_loop
                ):
                    return False
                if before and not (depth == shared and shapes.comes_before(trains, stack)):
                    return False
        if not before or begun or not self._is_script:
            return True
        # A script's validation begins with the function that has the loop, or calls the library's.
        own = [at for at in range(depth + 1) if not shapes.points[site[at]].function.library]
        if own and own[-1] == depth:
            name = shapes.points[site[depth]].function.code.co_name
            return parting >= depth - (name.startswith("<") and name != "<module>")
        return parting > (own[-1] if own else -1)

    def _not_validation(self, frames: Stack, begun: bool) -> Label:
        role = self._role(frames)
        if role is not None and role.phase in ("scorer-init", "compute"):
            return role
        return _TRAINING if begun and self._training_sites else START_UP

    def _without_a_pass(self, stack: Stack, begun: bool) -> Label:
        if self._training_sites:
            return self._not_validation(stack, begun)
        return self._role(stack) or _sampled(UNACCOUNTED)

    def _called(self, frames: Stack) -> str:
        """The user's first function in `frames`, or else the first public one."""
        functions = [self._shapes.points[index].function for index in frames]
        named = [it for it in functions if not it.code.co_name.startswith(("_", "<"))]
        own = [it for it in named if not it.library]
        public = [it for it in named if "<locals>" not in it.code.co_qualname]
        return next((f"{it.code.co_name}()" for it in own + public), "")

    def drivers_and_models(self) -> tuple[set[int], set[int]]:
        """By their code's id: functions that run the loop, and those that are the model's."""
        shapes = self._shapes
        looping = {
            shapes.code(i) for loop, s in self._kinds if loop for i in s[: len(loop.callers) + 1]
        }
        models = {shapes.code(i) for i in range(len(shapes.points)) if shapes.is_model(i)} - looping
        return self._on_sites - models, models


def _sampled(phase: str, name: str = "") -> Label:
    return Label(phase, name, "sampled")
