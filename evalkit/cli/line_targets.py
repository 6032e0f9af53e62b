"""Finds the functions that `--lines` names, in source that has not run yet."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.patches import when_imported
from evalkit.timing.lines import LineTracer
from evalkit.timing.recorder import active_tracer

_DECORATOR = f"__import__('importlib').import_module({__name__!r}).trace"


def trace(function: Any) -> Any:
    if tracer := active_tracer():
        tracer.add(function)
    return function


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.")
        else:
            yield from _definitions(child, prefix)


def mark(
    tree: ast.Module, names: list[str], namespace: Mapping[str, Any], undo: contextlib.ExitStack
) -> LineTracer | None:
    """A tracer for `names`: defined in `tree`, in `namespace`, or written `module:function`."""
    tracer = LineTracer() if names else None
    imported = {
        alias.asname or alias.name: f"{node.module}:{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and not node.level
        for alias in node.names
    }
    for name in names if tracer else ():
        assert tracer is not None
        head, dot, rest = name.partition(".")
        if found := [node for path, node in _definitions(tree) if name in (path, node.name)]:
            for node in found:
                decorator = ast.parse(_DECORATOR, mode="eval").body
                for part in ast.walk(decorator):
                    ast.copy_location(part, node)
                node.decorator_list.append(decorator)  # innermost, so it gets the bare function
        elif head in namespace:
            tracer.add(_attribute(namespace[head], rest, name))
        elif ":" in (full := imported[head] + dot + rest if head in imported else name):
            module, _, path = full.partition(":")
            undo.enter_context(when_imported(module, functools.partial(_add, tracer, module, path)))
        else:
            raise InputError(
                f"--lines: there is no function {name!r} in this code. Give its name, as in "
                "validate or Scorer.update, or for one in another module, package.module:name."
            )
    return tracer


def _add(tracer: LineTracer, module: str, path: str) -> None:
    tracer.add(_attribute(sys.modules[module], path, f"{module}:{path}"))


def _attribute(owner: Any, path: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, filter(None, path.split(".")), owner)
    except AttributeError as error:
        raise InputError(f"--lines: cannot find {name!r} ({error}). Check its spelling.") from None
