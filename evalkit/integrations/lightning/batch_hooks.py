"""What Lightning does around `validation_step` for each batch, done in the validator's process."""

import contextlib
import warnings
from typing import Any

import torch

from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.changes.eval_mode import autocasting, current_autocasts
from evalkit.evaluation.batch_functions import Steps
from evalkit.integrations.lightning.classes import has_own
from evalkit.integrations.lightning.validation_hooks import callbacks_of
from evalkit.workers import pickling
from evalkit.workers.apart import Apart

_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_START, _END = "on_validation_batch_start", "on_validation_batch_end"
BATCH_HOOKS = (*_TRANSFERS, _START, _END)
_STEPS = ("predict", "truth", "count")


def with_batch_hooks(trainer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`evaluate`'s options, changed so that its steps get each batch as Lightning would give it."""
    steps = Steps(*map(options.get, _STEPS))
    hooked = _Hooked(trainer, steps, options.get("to_device", True))
    own = {name: getattr(hooked, name) for name in _STEPS if name != "count" or steps.count}
    return options | own | {"to_device": False}


class _Hooked:
    """`truth` and `count` are asked right after `predict`, and get the batch that it prepared."""

    def __init__(self, trainer: Any, steps: Steps, moves: bool) -> None:
        module, data = trainer.lightning_module, trainer.datamodule
        self._steps, self._batch, self._index = steps, None, 0
        self._transfers = [
            (data if has_own(data, name) else module, name)
            for name in _TRANSFERS
            if has_own(data, name) or has_own(module, name) or (moves and name == _TRANSFERS[1])
        ]
        callbacks = [(it, (trainer, module)) for it in _with_batch_hooks(trainer)]
        self._owners: list[tuple[Any, Any]] = [*callbacks, (module, ())]
        self._has_gradients = torch.is_grad_enabled()  # a hook may have turned them on
        with trainer.precision_plugin.forward_context():
            self._autocasts = current_autocasts()
        casts = trainer.precision in ("16-true", "bf16-true", "64-true")
        self._precision = trainer.precision_plugin if casts else None

    def predict(self, module: Any, batch: Any) -> Any:
        with torch.set_grad_enabled(self._has_gradients):
            self._batch = batch = self._transferred(batch, module.device)
            for owner, arguments in self._owners:
                getattr(owner, _START)(*arguments, batch, self._index)
            with self._in_its_precision():
                output = self._steps.output(module, self._steps.inputs(batch))
            for owner, arguments in self._owners:
                _end(owner, (*arguments, None, batch, self._index))
            self._has_gradients = torch.is_grad_enabled()
        self._index += 1
        return output

    def _transferred(self, batch: Any, device: torch.device) -> Any:
        batch = self._precision.convert_input(batch) if self._precision else batch
        for owner, name in self._transfers:
            where = (device,) if name == _TRANSFERS[1] else ()
            batch = getattr(owner, name)(batch, *where, 0)
        return batch

    def _in_its_precision(self) -> contextlib.AbstractContextManager[Any]:
        precision = self._precision
        return precision.forward_context() if precision else autocasting(self._autocasts)

    def truth(self, _: Any) -> Any:
        return self._steps.target(self._batch)

    def count(self, _: Any) -> Any:
        return self._steps.count and self._steps.count(self._batch)


def _with_batch_hooks(trainer: Any) -> list[Any]:
    """One that only looks on at a batch's end, and holds a logger or a file, stays behind."""

    def can_go(callback: Any) -> bool:
        apart = Apart(torch.device("cpu"), {id(trainer): None})
        with contextlib.suppress(InputError):
            return bool(pickling.for_child(callback, "A callback", apart=apart))
        return False

    return [
        it
        for it in callbacks_of(trainer)
        if has_own(it, _START) or (has_own(it, _END) and can_go(it))
    ]


def _end(owner: Any, arguments: tuple[Any, ...]) -> None:
    """It may reset a state for the next batch. One that needs the step's outputs only looks on."""
    try:
        getattr(owner, _END)(*arguments)
    except Exception as error:
        warnings.warn(
            f"{type(owner).__name__}.{_END}() raised {type(error).__name__}. In the background it "
            "gets None for the outputs, as validation_step does not run.",
            EvalkitWarning,
            stacklevel=1,
        )
