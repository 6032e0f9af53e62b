"""Some changes as code, for `evaluate`, a loop of one's own, Lightning and Trainer."""

import ast
import builtins
import contextlib
import linecache
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from evalkit.changes.change import Alters, Change, Code

_CALL = "...  # call the model"


def code_for(changes: Sequence[Change], device: str) -> str:
    """It runs as it is, where `tune` was called."""
    if not changes:
        return "# No change was kept."
    before, around = for_a_loop(changes, device)
    sections = {
        "In your own loop, once:": f"import evalkit\nimport torch\n{before}",
        "In your own loop, around each call of the model:": "" if around == _CALL else around,
        "For Lightning: Trainer(**lightning_arguments)": _arguments(changes, "lightning", device),
        "For TrainingArguments(**trainer_arguments)": _arguments(changes, "trainer", device),
    }
    with_evalkit = (
        "# With evalkit: evalkit.evaluate(model, loader, metrics, **tuned.options)\n"
        "# With Trainer: evalkit's attach(trainer, metrics, **tuned.options)"
    )
    blocks = (f"# {title}\n{code}".rstrip() for title, code in sections.items() if code)
    return "\n\n".join([with_evalkit, *blocks])


def for_a_loop(changes: Sequence[Change], device: str) -> Code:
    lines, around = [], _CALL
    if fields := [f"{it.name}={_source(it)}" for it in changes if it.needs_a_copy]:
        lines.append(f"loader = evalkit.Settings({', '.join(fields)}).rebuild(loader)")
    if any(it.alters is Alters.BATCHES for it in changes):
        lines.append("# The batches differ. Weight each batch's mean by its samples or tokens.")
    for code in (change.code(device) for change in reversed(changes)):
        lines.append(code.before)
        above, indent, below = re.split(r"(?m)^( *)\.\.\.$", code.around)
        around = above + textwrap.indent(around, indent) + below
    return Code("\n".join(filter(None, lines)), around)


def _source(change: Change) -> str:
    """A function of the user's goes by its name, or by its code if it is a lambda."""
    value = change.value
    if not callable(value) or repr(value).startswith("lambda "):
        return repr(value)
    name, home = getattr(value, "__name__", ""), getattr(value, "__globals__", vars(builtins))
    if home.get(name) is value and home["__name__"] in ("__main__", "builtins"):
        return name
    return _lambda_of(value) or f"tuned.options['settings'].{change.name}"


def _lambda_of(function: Any) -> str:
    """Only if it needs none of the variables around it."""
    if getattr(function, "__name__", "") != "<lambda>":
        return ""
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return ""
    code = function.__code__
    tree = ast.parse("")
    with contextlib.suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    starts = {(line, column) for line, _, column, _ in code.co_positions()}
    own = (
        it
        for it in ast.walk(tree)
        if isinstance(it, ast.Lambda) and (it.body.lineno, it.body.col_offset) in starts
    )
    return next(map(ast.unparse, own), "")


def _arguments(changes: Sequence[Change], framework: str, device: str) -> str:
    arguments = {it: it.argument(framework, device) for it in changes}
    if not any(arguments.values()):
        return ""
    lines = [f"{framework}_arguments = dict({', '.join(filter(None, arguments.values()))})"]
    if shared := [it.name for it, own in arguments.items() if own and "_eval_" not in own]:
        lines.append(f"# This also changes training: {', '.join(shared)}.")
    if any(own and it.alters is Alters.BATCHES for it, own in arguments.items()):
        lines.append(
            "# A loss that is a mean over tokens moves with the batches, except under attach."
        )
    if lacking := [it.name for it, own in arguments.items() if not own]:
        lines.append(f"# It has no argument for: {', '.join(lacking)}.")
    return "\n".join(lines)
