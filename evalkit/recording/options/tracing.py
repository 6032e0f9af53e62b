"""Follows a test or a loop's bound back to the argument or attribute that a user can set."""

import ast
import linecache
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, Literal

from msgspec.structs import replace

from evalkit.base.option_names import SETTINGS
from evalkit.base.text import is_short_number
from evalkit.recording.options.conditions import (
    Loop,
    Place,
    Test,
    assigned_to,
    parsed,
    path_of,
    tree_of,
)
from evalkit.recording.options.values import (
    OBJECT,
    Path,
    Value,
    code_of,
    codes_of,
    is_a_bag,
    parameters_of,
)
from evalkit.recording.stacks import Point, StackTable
from evalkit.timing.labels import printable
from evalkit.timing.record import Option, Stack

Reading = dict[Path, Value]
Readings = Mapping[tuple[int, int], Reading]  # by the id of a function's code, and a line

# Such a value says where the program has got to, or where it runs.
_STATE = re.compile(
    r"^(is|has|should|current|global|local|world)_|rank|device|distributed|^(training|epoch|step)$"
)
_WORDS = re.compile(r"[a-z_]{1,40}(16|32)?[a-z_]{0,20}|[A-Z_]{1,40}")
_LIMITS = re.compile(SETTINGS["search"], re.I)
_CALLBACKS = re.compile("callback|hook|handler|listener|plugin|observer|extension|^cbs?$", re.I)


def shown(value: Any) -> str:
    """Nothing for a text or a long number, either of which may be a secret."""
    if type(value) in (int, float):
        return repr(value) if is_short_number(repr(value)) else ""
    return "" if isinstance(value, str) or value is OBJECT else repr(value)


def attribute(path: Path, holders: tuple[type, ...]) -> tuple[str, str] | None:
    """Its owner and the name that a user sets it by. None if it is only the object's state."""
    name, kind = path[-1], holders[-1]
    if not name.isidentifier():
        return None
    keys = (key for key, it in zip(path[1:], holders, strict=True) if issubclass(it, dict))
    if not all(map(_WORDS.fullmatch, keys)):  # any other may be data
        return None
    if is_a_bag(kind):
        at = max((at for at, it in enumerate(holders) if not is_a_bag(it)), default=None)
        owner = path[:-1] if at is None else (holders[at].__name__, *path[at + 1 : -1])
        return None if owner == ("kwargs",) else (".".join(owner), name)
    constructors = list(codes_of(kind, "__init__"))
    declared = (vars(it).get("__annotations__", ()) for it in kind.__mro__)
    if any(name in it for it in map(parameters_of, constructors)):
        return kind.__name__, name
    if values := [(code, it) for code in constructors for it in assigned_to(("self", name), code)]:
        stored = ((code, it) for code, value in values for it in _stored(value))
        given = (it for code, it in stored if it[0] in parameters_of(code)[1:] or "kw" in it[0])
        return next(((kind.__name__, it[-1]) for it in given), None)
    is_a_default = any(type(vars(it).get(name)) in (bool, int, float) for it in kind.__mro__)
    return (kind.__name__, name) if is_a_default or any(name in it for it in declared) else None


def _stored(value: ast.expr) -> Iterator[Path]:
    """What an assignment keeps as it is, or with a default."""
    match value:
        case _ if path := path_of(value):
            yield path
        case (
            ast.BoolOp(ast.Or(), [first, *_])
            | ast.IfExp(_, first, _)
            | ast.Call(ast.Name("bool" | "int" | "float" | "str" | "Path"), [first])
        ):
            yield from _stored(first)


def function_name(code: CodeType) -> str:
    name = code.co_qualname.rpartition("<locals>.")[2]
    return name.removesuffix(".__init__") if name.endswith(".__init__") else f"{name}()"


class Tracer:
    def __init__(self, stacks: StackTable, readings: Readings) -> None:
        self._stacks, self._points, self._readings = stacks, stacks.points, readings
        self._places: dict[int, Place] = {}

    def options_at(self, stack: Stack) -> Iterator[Option]:
        """Those that decide whether, or how often, the last frame's call is made."""
        if not self._reading(stack[-1]):
            return
        place = self._place(stack[-1])
        for test in place.tests:
            yield from self._in_a_test(stack, test)
        for loop in place.loops:
            for path in self._paths(stack[-1], loop.over):
                # A number that is too long to show is most likely a size, and no count of calls.
                if type(count := self._plain(stack[-1], path)) is int and shown(count):
                    yield from self._option(stack, path, "bound")
        for path, (value, _) in self._reading(stack[-1]).items():
            if (value is None or type(value) in (int, float)) and _LIMITS.search(path[-1]):
                yield from self._option(stack, path, "limit")

    def _in_a_test(self, stack: Stack, test: Test) -> Iterator[Option]:
        index, place = stack[-1], self._place(stack[-1])
        parts = list(self._parts(index, test.expression))
        divisors = [it.right for it in parts if type(getattr(it, "op", None)) is ast.Mod]  # type: ignore[attr-defined]
        periods = {path for it in divisors for path in self._paths(index, it)}
        for path in self._paths(index, test.expression):
            value = self._plain(index, path)
            others = [not value] if type(value) is bool else [None] if type(value) is str else [0]
            if path in periods:
                yield from self._option(stack, path, "period")
            for other in others if value is not None else ():

                def look_up(it: Path, changed: Path = path, to: Any = other) -> Any:
                    return to if it == changed else self._plain(index, it)

                outcome = place.value_of(test.expression, look_up)
                if outcome is OBJECT and path not in periods:
                    yield from self._option(stack, path, "test")
                elif outcome is not OBJECT and bool(outcome) != test.holds:
                    for it in self._option(stack, path, "switch", repr(other)):
                        yield replace(it, alone=test.alone)

    def _parts(self, index: int, expression: ast.expr) -> Iterator[ast.AST]:
        """Also those of the methods and properties of `self` that it uses."""
        kinds = (
            it.holders[0] for path, it in self._reading(index).items() if path[:-1] == ("self",)
        )
        kind = next(kinds, None)
        for part in self._place(index).parts(expression):
            yield part
            match part:
                case ast.Attribute(ast.Name("self"), name) if kind and (
                    code := code_of(kind, name)
                ):
                    yield from ast.walk(tree_of(code))

    def _paths(self, index: int, expression: ast.expr) -> list[Path]:
        paths = dict.fromkeys(filter(None, map(path_of, self._parts(index, expression))))
        return [it for it in paths if self._plain(index, it) is not OBJECT]

    def _option(
        self,
        stack: Stack,
        path: Path,
        how: Literal["switch", "test", "period", "bound", "limit"],
        off: str = "",
    ) -> Iterator[Option]:
        found = self._origin(stack, path)
        is_public = found and not found[0].startswith("_")
        if found and is_public and not any(map(_STATE.search, (path[-1], found[1]))):
            owner, name = map(printable, found)
            yield Option(owner, name, shown(self._plain(stack[-1], path)), how, off, stack[-1:])

    def _origin(self, stack: Stack, path: Path) -> tuple[str, str] | None:
        """An argument is followed outwards, for as long as the callers only pass it on."""
        index, root = stack[-1], path[0]
        function, (value, holders) = self._points[index].function, self._reading(index)[path]
        code, names = function.code, parameters_of(function.code)
        is_in_bags = all(map(is_a_bag, holders))
        if not is_in_bags:
            return attribute(path, holders)
        is_local = root in (*code.co_varnames, *code.co_cellvars)
        if not is_local:  # one of a module's own variables
            is_set = holders or root.isupper()
            return (".".join(path[:-1]), path[-1]) if is_set and not function.library else None
        if root not in names and not holders:
            return None
        if holders:
            is_data = re.search("batch|output|result|sample|log|state|item|data|metric", root)
            return None if is_data else (".".join(path[:-1]), path[-1])
        return self._passed(stack, root, value)

    def _passed(self, stack: Stack, name: str, value: Any) -> tuple[str, str] | None:
        """A user can only change what their own code passes, or what a library hands on for it."""
        code = self._points[stack[-1]].function.code
        names, own = parameters_of(code), (function_name(code), name)
        position = names.index(name) - (names[0] in ("self", "cls"))
        for depth in reversed(range(len(stack) - 1)):
            if not _is_a_caller(point := self._points[index := stack[depth]]):
                continue
            given, caller = self._place(index).argument(name, position), stack[: depth + 1]
            for outer in self._paths(index, given) if given else ():
                if self._plain(index, outer) == value and (found := self._origin(caller, outer)):
                    return found
            if given is None or hasattr(given, "lineno"):  # and it is not in `**options`
                is_fixed = given is None or isinstance(given, ast.Constant)
                return own if is_fixed and not point.function.library else None
            own, position = (function_name(point.function.code), name), -1
        return own

    def callback_at(self, stack: Stack) -> Iterator[Option]:
        """If the last frame was called as one of a collection of callbacks."""
        callee = self._points[stack[-1]]
        callers = [it for it in stack[:-1] if _is_a_caller(self._points[it])][-1:]
        for index in callers if _is_a_caller(callee) else ():
            for loop in self._place(index).loops[::-1]:
                if (path := self._callbacks_in(index, loop)) is not None:
                    name = self._class_or_function(stack[-1])
                    owner, collection = self._owner_of(index, path)
                    added = self._mention(name, stack[:-1])
                    yield Option(owner, collection, name, "callback", "", (index, stack[-1]), added)
                    return

    def _callbacks_in(self, index: int, loop: Loop) -> Path | None:
        place = self._place(index)
        if loop.target is None or place.call is None:
            return None
        targets = {it.id for it in ast.walk(loop.target) if isinstance(it, ast.Name)}
        if targets.isdisjoint(getattr(it, "id", "") for it in place.parts(place.call.func)):
            return None
        paths = filter(None, map(path_of, place.parts(loop.over)))
        named = (it for it in (*paths, *zip(targets)) if _CALLBACKS.search(it[-1]))
        return next(named, None)

    def _owner_of(self, index: int, path: Path) -> tuple[str, str]:
        holders = found.holders if (found := self._reading(index).get(path)) else ()
        owner = holders[-1].__name__ if holders else self._class_or_function(index)
        return printable(owner), printable(path[-1])

    def _class_or_function(self, index: int) -> str:
        own = (
            it.holders[0]
            for path, it in self._reading(index).items()
            if path[0] == "self" and it.holders
        )
        if kind := next(own, None):
            return printable(kind.__name__)
        name = self._points[index].function.code.co_qualname.rpartition("<locals>.")[2]
        return printable(name.partition(".")[0])

    def _mention(self, name: str, stack: Stack) -> Stack:
        """The first line that uses the name, in the user's files or else in the library's."""
        functions = [self._points[it].function for it in stack]
        telling = (it for it in functions if it.is_telling)
        files = {it.code.co_filename: it for it in sorted(telling, key=lambda it: it.library)}
        for file, function in files.items():
            if name in (source := "".join(linecache.getlines(file))) and (
                lines := _lines_that_use(name, parsed(source))
            ):
                return (self._stacks.line(function, min(lines)),)
        return ()

    def _place(self, index: int) -> Place:
        if index not in self._places:
            point = self._points[index]
            self._places[index] = Place(point.function.code, point.offset)
        return self._places[index]

    def _reading(self, index: int) -> Reading:
        point = self._points[index]
        return self._readings.get((id(point.function.code), point.line), {})

    def _plain(self, index: int, path: Path) -> Any:
        found = self._reading(index).get(path)
        return OBJECT if found is None else found.plain


def _is_a_caller(point: Point) -> bool:
    """And no decorator's wrapper."""
    code = point.function.code
    only_passes_on = code.co_argcount <= 1 and "args" in code.co_varnames[:2] and code.co_freevars
    return point.function.is_telling and not only_passes_on


def _lines_that_use(name: str, tree: ast.AST) -> list[int]:
    lines = []
    for node in ast.walk(tree):
        match node:
            case ast.Name(it) | ast.Attribute(_, it) | ast.Constant(it) if it == name:
                lines.append(node.lineno)
            case ast.FunctionDef(it, _, _, [decorator, *_]) if it == name:
                lines.append(decorator.lineno)
    return lines
