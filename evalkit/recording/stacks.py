"""Python stacks, stored as indices into one table of frames."""

import linecache
from types import CodeType, FrameType
from typing import NamedTuple

from evalkit.base.frames import Classes
from evalkit.base.libraries import METRIC_LIBRARIES, within
from evalkit.recording import roles
from evalkit.timing.labels import display_name, printable
from evalkit.timing.record import IMPORTS, Frame, Label, Stack

MAX_DEPTH = 48  # the outermost frames are kept, since blame falls on them


class _Function(NamedTuple):
    code: CodeType  # kept alive, so that its id stays its own
    library: bool
    may_have_role: bool
    in_metric_library: bool


class Walk(NamedTuple):
    stack: Stack
    role: Label | None  # of the outermost frame that has one
    constructor: FrameType | None  # the outermost `__init__` of a metric or of a user's class
    constructor_depth: int


class StackTable:
    """Interns the frames at and below `root`, the frame that started the profile."""

    def __init__(self, root: FrameType) -> None:
        self._above: set[FrameType] = set()
        frame = root.f_back
        while frame is not None:
            self._above.add(frame)
            frame = frame.f_back
        self._functions: dict[int, _Function] = {}
        self._indices: dict[tuple[int, int, str], int] = {}
        self._frames: list[tuple[_Function, int, str]] = []
        self._classes = Classes()
        self.drivers: set[int] = set()  # functions seen to run the loop, whatever they are called

    def chain(self, frame: FrameType | None) -> list[FrameType]:
        """The frames from the root down to `frame`."""
        frames = []
        while frame is not None and frame not in self._above:
            frames.append(frame)
            frame = frame.f_back
        return frames[: -MAX_DEPTH - 1 : -1]

    def function(self, frame: FrameType) -> _Function:
        code = frame.f_code
        function = self._functions.get(id(code))
        if function is None:
            module = str(frame.f_globals.get("__name__", ""))
            function = self._functions[id(code)] = _Function(
                code,
                roles.is_library(module, code),
                roles.may_have_role(module, code),
                within(module, METRIC_LIBRARIES),
            )
        return function

    def walk(self, leaf: FrameType | None) -> Walk:
        stack: list[int] = []
        outermost, constructor, depth = None, None, 0
        chain = self.chain(leaf)
        self._classes.keep_only(chain)
        for frame in chain:
            function = self.function(frame)
            role = None
            if outermost is None and function.may_have_role:
                role = outermost = roles.role(frame, self._classes.of)
                if role and role.phase != "predict" and id(function.code) in self.drivers:
                    role = outermost = None
            builds = function.code.co_name == "__init__" and (role or not function.library)
            if builds and constructor is None and outermost is role:
                constructor, depth = frame, len(stack)
            stack.append(self._index(function, frame.f_lineno or 0, role.phase if role else ""))
            if outermost is IMPORTS:
                break
        return Walk(tuple(stack), outermost, constructor, depth)

    def down_to_the_user(self, stack: Stack) -> Stack:
        """`stack` without the library frames below the user's last one."""
        while stack and self._frames[stack[-1]][0].library:
            stack = stack[:-1]
        return stack

    def _index(self, function: _Function, line: int, role: str) -> int:
        key = (id(function.code), line, role)
        if key not in self._indices:
            entry = (function, line, role)
            self._frames.append(entry)  # the sampler may append too, hence the search
            self._indices[key] = next(
                at for at in range(len(self._frames) - 1, -1, -1) if self._frames[at] is entry
            )
        return self._indices[key]

    def release(self) -> None:
        """Let go of the program's frames, and so of their variables."""
        self._above.clear()
        self._classes.keep_only(())

    def frames(self) -> tuple[Frame, ...]:
        for filename in {f.code.co_filename for f, _, _ in self._frames if not f.library}:
            linecache.checkcache(filename)
        return tuple(
            Frame(
                display_name(code.co_filename),
                line,
                code.co_qualname,
                "" if library else printable(linecache.getline(code.co_filename, line).strip()),
                library,
                role,
            )
            for (code, library, _, _), line, role in self._frames
        )
