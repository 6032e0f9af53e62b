import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.changes.change import Alters, Call, Change, Code, Job, Seen

_REPAYS = 300.0  # seconds of model calls. Compiling takes about a minute.


class Compile(Change):
    """Use `torch.compile`."""

    name, default, alters, order = "compile", False, Alters.ROUNDING, 6
    is_usual, starts_slowly = False, True

    @classmethod
    def values(cls, job: Job) -> Iterable[bool]:
        return [True]

    @classmethod
    def for_a_call(cls, seen: Seen) -> Iterable[Change]:
        return [cls(True)] if seen.device.type == "cuda" and seen.seconds_left > _REPAYS else []

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        """`forward` is replaced, so that methods such as `generate` call the compiled one too."""
        if not isinstance(model, torch.nn.Module):
            raise InputError(
                f"compile=True needs a torch.nn.Module, not a {type(model).__name__}. "
                "Call torch.compile on it yourself."
            )
        own = vars(model)
        with contextlib.ExitStack() as undo:
            if "forward" in own:
                undo.callback(own.update, forward=own["forward"])
            else:
                undo.callback(own.pop, "forward", None)
            own["forward"] = torch.compile(model.forward)
            yield call

    def code(self, device: str) -> Code:
        """Left on the model, it would run the original's weights in every `deepcopy`."""
        return Code(
            "import unittest.mock\ncompiled_forward = torch.compile(model.forward)",
            "with unittest.mock.patch.object(model, 'forward', compiled_forward):\n    ...",
        )

    def for_good(self, device: str) -> str:
        return "Validate with torch.compile(model)."

    def argument(self, framework: str, device: str) -> str:
        return "torch_compile=True" if framework == "trainer" else ""
