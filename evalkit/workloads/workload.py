"""A job that is ready for `evaluate`, and what the demos need to make one."""

import contextlib
import importlib.metadata
import io
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from evalkit.base.checks import missing_extra
from evalkit.base.errors import InputError
from evalkit.base.progress import Progress
from evalkit.base.system.files import write_atomically
from evalkit.evaluation.evaluate import evaluate
from evalkit.evaluation.result import Result
from evalkit.workers.threads import one_torch_thread

Net = TypeVar("Net", bound=torch.nn.Module)


@dataclass(frozen=True, repr=False)
class Workload:
    model: torch.nn.Module
    batches: Iterable[Any]
    metrics: Any
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of `evaluate`

    def run(self, **options: Any) -> Result:
        return evaluate(self.model, self.batches, self.metrics, **{**self.options, **options})


def packaged(distribution: str, ending: str) -> Path:
    """A data file of an installed package, found without the cost of importing that."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files(distribution) or ():
            if file.as_posix().endswith(ending):
                return Path(str(file.locate()))
    raise missing_extra(distribution, "demo")


def fitted(
    name: str,
    build: Callable[[], Net],
    steps: int,
    loss: Callable[[Net], torch.Tensor],
    rate: float = 0.02,
) -> Net:
    """`build()` after `steps` of Adam on `loss(model)`, from the user's cache if it is there."""
    path = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evalkit" / f"{name}.pt"
    )
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        with contextlib.suppress(Exception):  # missing, damaged or of another shape: fit it again
            model = build()
            model.load_state_dict(torch.load(path, weights_only=True))
            return model.eval()
        torch.default_generator.manual_seed(0)
        model = build()
        optimiser = torch.optim.Adam(model.parameters(), lr=rate)
        # The operations are tiny: if a core is busy, each would wait for its thread there.
        with one_torch_thread(), Progress("fitting the model", steps, "step", None) as bar:
            for step in range(steps):
                optimiser.zero_grad()
                loss(model).backward()
                optimiser.step()
                bar.reach(step + 1)
    optimiser.zero_grad()
    weights = io.BytesIO()
    torch.save(model.state_dict(), weights)
    with contextlib.suppress(OSError, InputError):  # without a cache it is only slower
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, weights.getvalue())
    return model.eval()
