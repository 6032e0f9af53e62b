"""What Lightning does to a batch before `validation_step`, done in the validator's process."""

import contextlib
import copy
from types import SimpleNamespace
from typing import Any

from evalkit.experiments.batch_functions import Steps
from evalkit.integrations.lightning.classes import is_overridden

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_STEPS = ("predict", "truth", "count")


def with_batch_hooks(trainer: Any, module: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`evaluate`'s options, changed so that its steps get each batch as Lightning would give it."""
    data = trainer.datamodule
    of_the_data = {it for it in _HOOKS if data is not None and is_overridden(it, data)}
    casts = trainer.precision in ("16-true", "bf16-true", "64-true")
    if not (of_the_data or casts or any(is_overridden(it, module) for it in _HOOKS)):
        return options
    steps = Steps(*map(options.get, _STEPS))
    hooked = _Hooked(steps, data, of_the_data, trainer.precision_plugin if casts else None)
    own = {name: getattr(hooked, name) for name in _STEPS if name != "count" or steps.count}
    return options | own | {"to_device": False}


def _validating() -> Any:
    """Stands in for the Trainer, which a hook often asks for its stage."""
    others = dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False)
    return SimpleNamespace(validating=True, evaluating=True, **others)


class _Hooked:
    """`truth` and `count` are asked right after `predict`, and get the batch that it prepared."""

    def __init__(self, steps: Steps, data: Any, of_the_data: set[str], precision: Any) -> None:
        self._steps, self._of_the_data, self._precision = steps, of_the_data, precision
        self._batch = self._data = None
        if of_the_data:
            self._data = copy.copy(data)
            self._data.trainer = _validating()

    def predict(self, module: Any, batch: Any) -> Any:
        before, transfer, after = (
            getattr(self._data if name in self._of_the_data else module, name) for name in _HOOKS
        )
        precision = self._precision
        batch = precision.convert_input(batch) if precision else batch
        module.trainer = _validating()
        try:
            self._batch = after(transfer(before(batch, 0), module.device, 0), 0)
        finally:
            module.trainer = None
        with precision.forward_context() if precision else contextlib.nullcontext():
            return self._steps.output(module, self._steps.inputs(self._batch))

    def truth(self, _: Any) -> Any:
        return self._steps.target(self._batch)

    def count(self, _: Any) -> Any:
        return self._steps.count and self._steps.count(self._batch)
