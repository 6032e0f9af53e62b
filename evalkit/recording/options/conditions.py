"""What the source says of one place in a function: the tests and loops around it, and its call."""

import ast
import functools
import itertools
import linecache
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from evalkit.recording.options.values import OBJECT, Path

_EXITS = (ast.Return, ast.Continue, ast.Break)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEEPEST = 4  # of variables that are made from others


class Test(NamedTuple):
    expression: ast.expr
    holds: bool  # or else the place is reached where it does not
    alone: bool  # it guards one statement, which only makes a call


class Loop(NamedTuple):
    target: ast.expr | None
    over: ast.expr  # or the test of a `while`


class Place:
    def __init__(self, code: CodeType, offset: int) -> None:
        self.tests: list[Test] = []
        self.loops: list[Loop] = []
        self.call: ast.Call | None = None
        line, _, column, _ = at = next(itertools.islice(code.co_positions(), offset // 2, None))
        self._start, self._end = (line or 0, column or 0), (at[1] or 0, at[3] or 0)
        self._function = tree_of(code)
        node: ast.AST | None = self._function
        while node is not None:
            inside = next(filter(self._is_in, ast.iter_child_nodes(node)), None)
            self._note(node, inside)
            node = inside

    def _is_in(self, node: Any) -> bool:
        if not hasattr(node, "lineno"):  # as the clauses of `with` and of a comprehension
            return any(map(self._is_in, ast.iter_child_nodes(node)))
        return (node.lineno, node.col_offset) <= self._start and self._end <= (
            node.end_lineno,
            node.end_col_offset,
        )

    def _note(self, node: ast.AST, inside: Any) -> None:
        if isinstance(node, ast.Call):
            self.call = node
        elif isinstance(node, ast.If | ast.IfExp) and inside not in (None, node.test):
            body = node.body if isinstance(node.body, list) else [node.body]
            self.tests.append(Test(node.test, inside in body, _is_one_call(body)))
        elif isinstance(node, ast.BoolOp) and inside is not None:
            earlier = node.values[: node.values.index(inside)]
            self.tests += [
                Test(it, isinstance(node.op, ast.And), inside is node.values[-1]) for it in earlier
            ]
        elif isinstance(node, ast.For) and inside in node.body:
            self.loops.append(Loop(node.target, node.iter))
        elif isinstance(node, ast.While) and inside in node.body:
            self.loops.append(Loop(None, node.test))
        elif isinstance(node, _COMPREHENSIONS):
            self.loops += [Loop(it.target, it.iter) for it in node.generators]
        for _, block in ast.iter_fields(node):
            if isinstance(block, list) and inside in block:
                branches = (it for it in block[: block.index(inside)] if isinstance(it, ast.If))
                rests = ((it, block[block.index(it) + 1 :]) for it in branches if _leaves(it))
                self.tests += [Test(it.test, False, _is_one_call(rest)) for it, rest in rests]

    def origin(self, name: str) -> ast.expr | None:
        """What was last assigned to a variable, above this place."""
        found = [it for it in _assignments(self._function) if it[0] == (name,)]
        above = [value for _, value in found if (value.lineno, value.col_offset) < self._start]
        return max(above, key=lambda it: it.lineno, default=None)

    def parts(self, expression: ast.expr, depth: int = _DEEPEST) -> Iterator[ast.AST]:
        """Those of the expression, and of what its variables were made from."""
        for node in ast.walk(expression):
            yield node
            if depth and isinstance(node, ast.Name) and (origin := self.origin(node.id)):
                yield from self.parts(origin, depth - 1)

    def argument(self, name: str, position: int) -> ast.expr | None:
        """What the call passes for a parameter. For `**options`, that is `options[name]`."""
        if self.call is None:
            return None
        named = {it.arg: it.value for it in self.call.keywords}
        known = list(itertools.takewhile(lambda it: type(it) is not ast.Starred, self.call.args))
        if name in named or 0 <= position < len(known):
            return named.get(name) or known[position]
        return ast.Attribute(named[None], name) if None in named else None

    def value_of(self, node: Any, look_up: Callable[[Path], Any], depth: int = _DEEPEST) -> Any:
        """OBJECT if it is not known. Only operators are applied, and only to plain values."""
        if isinstance(node, ast.Name) and depth and (origin := self.origin(node.id)):
            if (value := self.value_of(origin, look_up, depth - 1)) is not OBJECT:
                return value
            return OBJECT if self._may_vary(origin, look_up) else look_up((node.id,))
        if (path := path_of(node)) is not None:
            return look_up(path)
        if isinstance(node, ast.Constant):
            return node.value
        values = [self.value_of(it, look_up, depth) for it in _operands(node)]
        if isinstance(node, ast.BoolOp):
            settles = isinstance(node.op, ast.Or)
            settled = (it for it in values if it is not OBJECT and bool(it) == settles)
            return next(settled, OBJECT if any(it is OBJECT for it in values) else values[-1])
        if not values or any(it is OBJECT for it in values):
            return OBJECT
        return _applied(node, [ast.Constant(it) for it in values])

    def _may_vary(self, origin: ast.expr, look_up: Callable[[Path], Any]) -> bool:
        return any(look_up(it) is not OBJECT for it in filter(None, map(path_of, ast.walk(origin))))


def _is_one_call(block: Sequence[ast.AST]) -> bool:
    return len(block) == 1 and isinstance(block[0], ast.Expr)


def _leaves(branch: ast.If) -> bool:
    return isinstance(branch.body[-1], _EXITS)


def _operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.Add | ast.Sub):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    return node.values if isinstance(node, ast.BoolOp) else []


def _applied(node: Any, values: list[Any]) -> Any:
    same: ast.expr
    if isinstance(node, ast.Compare):
        same = ast.Compare(values[0], node.ops, values[1:])
    elif isinstance(node, ast.BinOp):
        same = ast.BinOp(values[0], node.op, values[1])
    else:
        same = ast.UnaryOp(node.op, values[0])
    try:
        with warnings.catch_warnings(action="ignore"):  # of `1 is None`
            return eval(compile(ast.fix_missing_locations(ast.Expression(same)), "", "eval"), {})
    except (TypeError, ValueError, ArithmeticError):
        return OBJECT


def path_of(node: Any) -> Path | None:
    """Of `a.b`, `a["b"]`, `a.get("b")`, `getattr(a, "b")` and the like."""
    match node:
        case ast.Name(name):
            return (name,)
        case (
            ast.Attribute(owner, str(name))
            | ast.Subscript(owner, ast.Constant(str(name)))
            | ast.Call(ast.Attribute(owner, "get" | "pop"), [ast.Constant(str(name)), *_])
            | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_])
        ):
            return (*path, name.lstrip("_")) if (path := path_of(owner)) else None
    return None


@functools.lru_cache(maxsize=256)
def _assignments(function: ast.AST) -> list[tuple[Path | None, ast.expr]]:
    found = []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                found += [(path_of(name), value) for name, value in pairs]
    return found


def assigned_to(path: Path, code: CodeType) -> list[ast.expr]:
    return [value for target, value in _assignments(tree_of(code)) if target == path]


def tree_of(code: CodeType) -> ast.AST:
    """A function's own lines, as a whole file of a library takes long to parse."""
    lines = linecache.getlines(code.co_filename)
    if code.co_name.startswith("<"):
        return parsed("".join(lines)) if code.co_name == "<module>" else parsed("")
    last = max((end for _, end, *_ in code.co_positions() if end), default=0)
    own = "".join(lines[code.co_firstlineno - 1 : last])
    above = "\n" * (code.co_firstlineno - 2) + "if 1:\n" if own[:1].isspace() else None
    return parsed((above or "\n" * (code.co_firstlineno - 1)) + own, unwrap=above is not None)


@functools.lru_cache(maxsize=256)
def parsed(source: str, unwrap: bool = False) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
    return tree.body[0].body[0] if unwrap else tree  # type: ignore[attr-defined]
