"""Some changes as code, for `evaluate`, a loop of one's own, Lightning and Trainer."""

import ast
import re
import textwrap
from collections.abc import Sequence

from evalkit.changes.change import Change, Code

_CALL = "...  # call the model"


def code_for(changes: Sequence[Change], device: str) -> str:
    """It runs as it is, given `model` and `loader`, and `length` if that is the user's own."""
    if not changes:
        return "# No change was kept."
    before, around = for_a_loop(changes, device)
    sections = {
        "In your own loop, once:": f"import evalkit\nimport torch\n{before}",
        "In your own loop, around each call of the model:": "" if around == _CALL else around,
        "For Lightning: Trainer(**lightning_arguments)": _arguments(changes, "lightning"),
        "For TrainingArguments(**trainer_arguments)": _arguments(changes, "trainer"),
    }
    with_evalkit = (
        "# With evalkit: evalkit.evaluate(model, loader, metrics, **tuned.options)\n"
        "# With Trainer: evalkit's attach(trainer, metrics, **tuned.options)"
    )
    blocks = (f"# {title}\n{code}".rstrip() for title, code in sections.items() if code)
    return "\n\n".join([with_evalkit, *blocks])


def for_a_loop(changes: Sequence[Change], device: str) -> Code:
    lines, around = [], _CALL
    if fields := [f"{it.name}={_source(it.value)}" for it in changes if it.needs_a_copy]:
        lines.append(f"loader = evalkit.Settings({', '.join(fields)}).rebuild(loader)")
    for code in (change.code(device) for change in reversed(changes)):
        lines.append(code.before)
        above, indent, below = re.split(r"(?m)^( *)\.\.\.$", code.around)
        around = above + textwrap.indent(around, indent) + below
    return Code("\n".join(filter(None, lines)), around)


def _source(value: object) -> str:
    try:
        ast.parse(repr(value))
    except SyntaxError:
        return "length"
    return repr(value)


def _arguments(changes: Sequence[Change], framework: str) -> str:
    arguments = {it: it.argument(framework) for it in changes}
    if not any(arguments.values()):
        return ""
    lines = [f"{framework}_arguments = dict({', '.join(filter(None, arguments.values()))})"]
    if shared := [it.name for it, own in arguments.items() if own and "_eval_" not in own]:
        lines.append(f"# This also changes training: {', '.join(shared)}.")
    if lacking := [it.name for it, own in arguments.items() if not own]:
        lines.append(f"# It has no argument for: {', '.join(lacking)}.")
    return "\n".join(lines)
