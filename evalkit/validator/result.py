"""What a `BackgroundValidator` gives for each step."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from evalkit.base.text import visible
from evalkit.evaluation.result import Result
from evalkit.validator.snapshot import Weights


@dataclass(frozen=True, repr=False)
class StepResult(Result):
    """A `Result` with its `step`. It holds a copy of the weights for as long as you keep it."""

    step: Any = None
    _weights: Weights | None = field(default=None, compare=False)

    @classmethod
    def of(cls, result: Result, step: Any, weights: Weights | None) -> "StepResult":
        own = {it.name: getattr(result, it.name) for it in fields(Result)}
        return cls(**own, step=step, _weights=weights)

    @cached_property
    def weights(self) -> dict[str, Any] | None:
        """The `state_dict` that earned these scores, on the CPU. On ranks, only rank 0 has it."""
        state_dict = self._weights.state_dict() if self._weights else None
        vars(self)["_weights"] = None  # its shared memory can be used again
        return state_dict

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "weights": self.weights, "_weights": None}

    def _heading(self) -> str:
        return f"step {visible(self.step)}: {super()._heading()}"
