"""The hooks around one of Lightning's validations. They run in the training process.

So a copy that is taken between them has what they set up, such as averaged weights.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.patches import set_to
from evalkit.integrations.lightning.classes import (
    Checkpoint,
    EarlyStopping,
    ProgressBar,
    has_own,
)
from evalkit.integrations.swaps import glance_at
from evalkit.models.eval_mode import restoring

_STARTS = ("on_validation_start", "on_validation_epoch_start")
_ENDS = ("on_validation_epoch_end", "on_validation_end")
_COLLECTING = ("validation_step", "on_validation_batch_end")


def callbacks_of(trainer: Any) -> list[Any]:
    """Without those that need the score or the batches in this process, and evalkit's own."""
    return [
        it
        for it in trainer.callbacks
        if not isinstance(it, Checkpoint | EarlyStopping | ProgressBar)
        and not any(kind.__module__.startswith("evalkit.") for kind in type(it).__mro__)
    ]


@contextlib.contextmanager
def validating(trainer: Any) -> Iterator[None]:
    module = trainer.lightning_module
    owners = [(it, (trainer, module)) for it in callbacks_of(trainer)] + [(module, ())]
    restores_itself = has_own(module, "on_validation_model_train")
    with (
        restoring(None if restores_itself else module, module.device),
        set_to(trainer.state, "stage", type(trainer.state.stage).VALIDATING),
        set_to(module, "log", _ignore),  # it would be a summary of no batches
    ):
        before = glance_at(module)
        module.on_validation_model_eval()
        for hook in _STARTS:
            for owner, arguments in owners:
                getattr(owner, hook)(*arguments)
        try:
            yield
        finally:
            failed = [
                failure
                for hook in _ENDS
                for owner, arguments in owners
                if not _only_sums_up(owner) and (failure := _failure_of(owner, hook, arguments))
            ]
            if restores_itself:
                module.on_validation_model_train()
    if failed:
        _judge(*failed[0], is_undone=glance_at(module) == before)


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _only_sums_up(owner: Any) -> bool:
    """It has seen no batch here, and has set up nothing that it must undo."""
    return has_own(owner, *_COLLECTING) and not has_own(owner, "on_validation_model_eval", *_STARTS)


def _failure_of(owner: Any, hook: str, arguments: Any) -> tuple[str, Exception] | None:
    try:
        getattr(owner, hook)(*arguments)
    except Exception as error:
        return f"{type(owner).__name__}.{hook}()", error
    return None


def _judge(hook: str, error: Exception, is_undone: bool) -> None:
    """An end hook often fails on the empty list that `validation_step` would have filled."""
    cause = f"{hook} raised {type(error).__name__}, as no validation batch runs in this process"
    if not is_undone:
        raise InputError(
            f"{cause}. The module is still as it was set up for validation, so training cannot go "
            "on. Undo that first in the hook, and return early if there are no outputs."
        ) from error
    warnings.warn(f"{cause}. Training goes on.", EvalkitWarning, stacklevel=1)
