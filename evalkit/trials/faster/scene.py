"""Tells validation from training while the program runs.

A model call under `no_grad` may feed training, as a teacher's or a feature extractor's does. There
even another rounding would change the weights. So may validation's own outputs and scores, as soft
labels or as weights for classes. In a program that trains, outputs therefore keep every bit, unless
the settings hold for the loop.
"""

import enum
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from evalkit.changes.settings import Loop
from evalkit.data.loaders import length_of
from evalkit.data.rebuilding import batch_size_of
from evalkit.trials.faster import names

_OF_A_STEP = 2  # calls of one model that may still belong to a step of training


class Role(enum.IntEnum):
    TRAINING = enum.auto()  # no change is made
    UNSURE = enum.auto()  # only those that keep every bit
    VALIDATION = enum.auto()  # also the settings


@dataclass(eq=False)
class Pass:
    """Over a DataLoader."""

    role: Role
    iterator: "weakref.ref[Any] | None" = None
    dataset: int = 0  # its id
    loader: str = ""  # in words
    batch_size: int = 0
    fetched: int = 0
    left: int = 0  # batches
    seconds: float = 0.0  # of loading
    began: float = 0.0  # to be steady
    stack: tuple[CodeType, ...] = ()  # where it began, outermost first
    takes_settings: bool = False  # for its calls
    may_regroup: bool = False
    is_regrouped: bool = False
    is_exhausted: bool = False
    has_called: bool = False  # a model, under no_grad
    has_validated: bool = False
    device: torch.device | None = None  # of a model that was called on its batches
    watcher: Any = None  # `watcher(load)` stands in for loading a batch
    name: str = ""  # of its dataset's class
    may_look_ahead: bool = False  # to its workers' next batch


class Scene:
    def __init__(self, owner: FrameType, checked_in: tuple[Loop, ...], foresees: bool) -> None:
        """Unless it `foresees`, code for training counts only once it runs."""
        self._owner: FrameType | None = owner
        self._checked_in, self._foresees = checked_in, foresees
        self._entries = {it.entry for it in checked_in}
        self._says: dict[CodeType, Role] = {}
        self._training_data: set[int] = set()
        self._passes: dict[tuple[Any, ...], Pass] = {}  # the last from each place
        self._current: Pass | None = None
        self.steps = 0  # signs of training so far
        self.trains = False  # the program has, or has code for it
        self.loops: dict[Loop, None] = {}  # that have validated

    @property
    def is_tuned(self) -> bool:
        return bool(self._checked_in)

    @property
    def current(self) -> Pass | None:
        """The pass that gave the last batch, unless it has ended or was left."""
        now = self._current
        return now if now and now.iterator and now.iterator() is not None else None

    @current.setter
    def current(self, this: Pass | None) -> None:
        self._current = this

    def close(self) -> None:
        """The frame holds all of the program's variables, and a pass may hold its loader."""
        self._owner, self._current, self._passes = None, None, {}

    def note_training(self) -> None:
        self.steps, self.trains = self.steps + 1, True
        if now := self.current:
            now.role = Role.TRAINING
            self._training_data.add(now.dataset)

    def begin(self, loader: Any, frame: FrameType) -> Pass:
        frames = list(self._frames(frame))
        role = Role.TRAINING if id(loader.dataset) in self._training_data else self._read(frames)
        size, order = batch_size_of(loader) or 0, type(loader.sampler).__name__
        words = f"{length_of(loader.sampler)} samples by a {order}, in batches of {size}"
        this = Pass(role, None, id(loader.dataset), words, size, left=length_of(loader) or 0)
        this.stack = tuple(it.f_code for it in reversed(frames))
        this.takes_settings = role > Role.TRAINING and self._was_checked(frames, words)
        last, self._passes[this.stack, words] = self._passes.get((this.stack, words)), this
        this.may_regroup = this.takes_settings and self._may_regroup(this, last, frames)
        return this

    def _may_regroup(self, this: Pass, last: Pass | None, frames: list[FrameType]) -> bool:
        """A loop that counts its batches, to stop early or to start again, would get other samples.

        `tune` has seen that its own function does not. From another place, such as Lightning's
        `fit`, a plain pass has to show it first. Without `tune`, it must also run until the end.
        """
        if last is not None and last.role > Role.TRAINING:
            is_whole = not last.left if self._checked_in else last.is_exhausted
            return last.is_regrouped or (last.has_validated and is_whole)
        said = [self._said_by(it) for it in frames]
        is_named = Role.VALIDATION in said[:-1]
        if this.role < Role.VALIDATION or (torch.is_grad_enabled() and not is_named):
            return False
        if not self._checked_in:
            return "iter" not in frames[0].f_code.co_names
        tuned = {it.caller for it in self._checked_in}
        is_tuned = any(it.co_qualname in tuned for it in this.stack)
        return is_tuned or not (self.steps or Role.TRAINING in said)

    def of_a_call(self, frame: FrameType, in_a_row: int) -> tuple[Role, bool]:
        """Its role, and whether it takes the settings. It is the model's `in_a_row`th call since
        the last sign of training."""
        frames, now = list(self._frames(frame)), self.current
        role, is_in_a_pass = self._read(frames), now is not None and now.role is Role.VALIDATION
        if self.trains and not is_in_a_pass and in_a_row <= _OF_A_STEP:
            role = min(role, Role.UNSURE)
        validates = role is Role.VALIDATION
        if now is not None and now.role is Role.TRAINING:
            now.has_called = True
            return (role if validates else Role.TRAINING), False
        if validates:
            self.loops[self._loop_of(frames, now)] = None
        if now is None:
            return role, validates and self._was_checked(frames, None)
        now.has_called, now.has_validated = True, now.has_validated or validates
        return role, validates and now.takes_settings

    def only_scores(self, frame: FrameType) -> bool:
        """Whether a call's output seems to give scores, in a program with no code for training."""
        frames = list(self._frames(frame))
        is_named = Role.VALIDATION in map(self._said_by, frames[:-1])
        return not self.trains and (is_named or any(map(names.scores, frames)))

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        """Outwards, as far as the `with` statement."""
        while frame is not None:
            yield frame
            frame = None if frame is self._owner else frame.f_back

    def _read(self, frames: list[FrameType]) -> Role:
        """The innermost function that tells decides."""
        said = [self._said_by(it) for it in frames]
        if not self.trains:
            makes_data = any(names.makes_data(it.f_code) for it in frames[:-1])
            return (
                Role.UNSURE if makes_data and Role.VALIDATION not in said[:-1] else Role.VALIDATION
            )
        telling = said.index(Role.TRAINING) if Role.TRAINING in said else len(said) - 1
        if Role.VALIDATION not in said[:telling]:
            return Role.UNSURE
        tuned = (at for at in range(telling) if frames[at].f_code.co_qualname in self._entries)
        callers = frames[next(tuned, said.index(Role.VALIDATION)) : telling]
        return Role.UNSURE if any(names.predicts(it.f_code) for it in callers) else Role.VALIDATION

    def _said_by(self, frame: FrameType) -> Role:
        if (code := frame.f_code) not in self._says:
            is_checked = any(it.function == code.co_qualname for it in self._checked_in)
            role = Role.VALIDATION if is_checked or names.validates(code) else Role.UNSURE
            self._says[code] = Role.TRAINING if names.trains(frame) else role
            self.trains = self.trains or (self._foresees and names.leads_to_training(frame))
        return self._says[code]

    def _was_checked(self, frames: list[FrameType], loader: str | None) -> bool:
        running = {it.f_code.co_qualname for it in frames}
        fits = (it.function in running and loader in (None, it.loader) for it in self._checked_in)
        return not self._checked_in or any(fits)

    def _loop_of(self, frames: list[FrameType], now: Pass | None) -> Loop:
        """The innermost function that both began the pass and led to the call."""
        codes = [it.f_code for it in frames[::-1] if it is not self._owner]
        named = [it.co_qualname for it in codes if it.co_name[0] != "<"]
        entry = named[0] if named else ""
        caller = entry if named and codes[0].co_name[0] != "<" else ""
        if now is None:
            return Loop(entry, "", caller, entry)
        shared = [it for it, other in zip(codes, now.stack[1:], strict=False) if it is other]
        return Loop(shared[-1].co_qualname if shared else "", now.loader, caller, entry)
