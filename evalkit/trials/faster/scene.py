"""Tells validation from training while the program runs.

A model call under `no_grad` may feed training, as a teacher's or a feature extractor's does. There
even another rounding would change the weights. So in a program that trains, it takes a function
that is named for validation to allow that.
"""

import contextlib
import enum
import functools
import inspect
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from evalkit.base.libraries import is_installed, within
from evalkit.changes.reach import names_in
from evalkit.changes.settings import Loop
from evalkit.data.loaders import length_of
from evalkit.data.rebuilding import batch_size_of

_VALIDATES = re.compile(r"\b(val|valid|validat\w*|eval|evaluat\w*|test|testing)\b")
_TRAINS = re.compile(r"\b(train|training|fit)\b")
_MAKES_DATA = re.compile(r"\b(predict|pseudo\w*|extract\w*|labels?|mine|mining|precompute)\b")
_OF_A_STEP = 2  # calls of one model that may still belong to a step of training


class Role(enum.IntEnum):
    TRAINING = enum.auto()  # no change is made
    UNSURE = enum.auto()  # only those that keep every bit
    VALIDATION = enum.auto()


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
    takes_settings: bool = False
    is_regrouped: bool = False
    has_called: bool = False  # a model, under no_grad
    device: torch.device | None = None  # of a model that was called on its batches
    watcher: Any = None  # `fetch(load)` stands in for loading a batch


class Scene:
    def __init__(self, owner: FrameType, checked_in: tuple[Loop, ...]) -> None:
        self._owner: FrameType | None = owner
        self._checked_in = checked_in
        self._says: dict[CodeType, Role] = {}
        self._training_data: set[int] = set()
        self._current: Pass | None = None
        self.steps = 0  # signs of training so far
        self.trains = False  # the program has, or has code for it
        self.loops: dict[Loop, None] = {}  # that have validated

    @property
    def current(self) -> Pass | None:
        """The pass that gave the last batch, unless it has ended or was left."""
        now = self._current
        return now if now and now.iterator and now.iterator() is not None else None

    @current.setter
    def current(self, this: Pass | None) -> None:
        self._current = this

    def close(self) -> None:
        """The frame holds all of the program's variables."""
        self._owner = None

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
        this = Pass(role, None, id(loader.dataset), words, size)
        this.left, this.stack = length_of(loader) or 0, tuple(it.f_code for it in frames[::-1])
        this.takes_settings = role is Role.VALIDATION and self._was_checked(frames, this.loader)
        return this

    def of_a_call(self, frame: FrameType, in_a_row: int) -> tuple[Role, bool]:
        """Its role, and whether it takes the settings. It is the model's `in_a_row`th call since
        the last sign of training."""
        frames, now = list(self._frames(frame)), self.current
        role = self._read(frames)
        if now is not None:
            now.has_called = True
        is_in_a_pass = now is not None and now.role is Role.VALIDATION
        if self.trains and not is_in_a_pass and in_a_row <= _OF_A_STEP:
            role = min(role, Role.UNSURE)
        if now is not None and now.role is Role.TRAINING:
            return (role if role is Role.VALIDATION else Role.TRAINING), False
        if role is Role.VALIDATION:
            self.loops[self._loop_of(frames, now)] = None
        if now is not None and now.takes_settings:
            return role, role is Role.VALIDATION
        return role, role is Role.VALIDATION and now is None and self._was_checked(frames, None)

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        """Outwards, as far as the `with` statement."""
        while frame is not None:
            yield frame
            frame = None if frame is self._owner else frame.f_back

    def _read(self, frames: list[FrameType]) -> Role:
        """The innermost function that tells decides."""
        said = [self._said_by(it) for it in frames]
        self.trains |= Role.TRAINING in said
        if not self.trains:
            return Role.VALIDATION
        telling = frames[: said.index(Role.TRAINING)] if Role.TRAINING in said else frames[:-1]
        if Role.VALIDATION not in said[: len(telling)]:
            return Role.UNSURE
        callers = telling[said.index(Role.VALIDATION) :]
        makes_data = any(_MAKES_DATA.search(_words(it.f_code.co_name)) for it in callers)
        return Role.UNSURE if makes_data else Role.VALIDATION

    def _said_by(self, frame: FrameType) -> Role:
        if (code := frame.f_code) not in self._says:
            is_checked = any(it.function == code.co_qualname for it in self._checked_in)
            is_ours = within(str(frame.f_globals.get("__name__")), ("evalkit", "torch"))
            if not is_ours and _trains(code, frame.f_globals, set()):
                self._says[code] = Role.TRAINING
            elif is_checked or _VALIDATES.search(_words(code.co_qualname.split("<locals>")[-1])):
                self._says[code] = Role.VALIDATION
            else:
                self._says[code] = Role.UNSURE
        return self._says[code]

    def _was_checked(self, frames: list[FrameType], loader: str | None) -> bool:
        names = {it.f_code.co_qualname for it in frames}
        fits = (it.function in names and loader in (None, it.loader) for it in self._checked_in)
        return not self._checked_in or any(fits)

    def _loop_of(self, frames: list[FrameType], now: Pass | None) -> Loop:
        """The innermost function that both began the pass and led to the call."""
        codes = [it.f_code for it in frames[::-1] if it is not self._owner]
        if now is None:
            return Loop(next((it.co_qualname for it in codes if it.co_name[0] != "<"), ""))
        shared = [it for it, other in zip(codes, now.stack[1:], strict=False) if it is other]
        return Loop(shared[-1].co_qualname if shared else "", now.loader)


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub(r"[_\d]|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _trains(code: CodeType, space: dict[str, Any], seen: set[CodeType]) -> bool:
    """Going by its names, and by those of the user's functions and classes that it names."""
    names = set(names_in(code))
    switches_modes = "eval" in names
    if {"backward", "fit"} & names or ("train" in names and not switches_modes):
        return True
    if not seen and _TRAINS.search(words := _words(code.co_name)) and not _VALIDATES.search(words):
        return True
    seen.add(code)
    functions = [it for name in names for it in _own_functions(space.get(name))]
    return any(
        _trains(it.__code__, it.__globals__, seen) for it in functions if it.__code__ not in seen
    )


def _own_functions(value: Any) -> Iterator[Any]:
    for member in list(vars(value).values()) if isinstance(value, type) else [value]:
        with contextlib.suppress(ValueError):  # its wrappers go round in a circle
            if inspect.isfunction(member) and inspect.isfunction(inner := inspect.unwrap(member)):
                is_ours = within(str(inner.__module__), ("evalkit",))
                yield from () if is_ours or is_installed(inner.__code__.co_filename) else [inner]
