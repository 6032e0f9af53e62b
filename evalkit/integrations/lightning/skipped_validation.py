"""What else Lightning's own validation would have done, now that it does not run."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from evalkit.base.errors import EvalkitWarning
from evalkit.base.libraries import within

_STARTS = ("on_validation_start", "on_validation_epoch_start")
_KNOWN = ("lightning", "pytorch_lightning", "evalkit")


def _averages(callback: Any) -> bool:
    """By name, since only newer releases of Lightning have the class."""
    return any(kind.__name__ == "WeightAveraging" for kind in type(callback).__mro__)


@contextlib.contextmanager
def averaged_weights(trainer: Any, module: Any) -> Iterator[None]:
    """Lightning's EMA swaps its weights in for each validation."""
    with contextlib.ExitStack() as undo:
        for callback in filter(_averages, trainer.callbacks):
            callback.on_validation_epoch_start(trainer, module)
            undo.callback(callback.on_validation_epoch_end, trainer, module)
        yield


def warn_of_differences(trainer: Any, module: Any) -> None:
    if trainer.enable_validation:
        _warn(
            "Lightning runs its own validation too, so training still waits for one. Pass "
            "limit_val_batches=0 to the Trainer."
        )
    others = [it for it in trainer.callbacks if not _averages(it)]
    for owner in (module, *others):
        for hook in _STARTS:
            if not within(getattr(owner, hook).__module__, _KNOWN):
                _warn(
                    f"{type(owner).__name__}.{hook}() does not run for a background validation. If "
                    "it swaps in averaged weights, the scores are of the raw ones. Lightning's "
                    "WeightAveraging callback is followed."
                )


def warn_if_not_the_best(trainer: Any, best: str) -> None:
    """`ckpt_path="best"` asks the ModelCheckpoint, which without a monitor gives its last."""
    stock = trainer.checkpoint_callback
    is_the_last = (
        getattr(stock, "monitor", "") is None and trainer.ckpt_path == stock.best_model_path
    )
    if best and is_the_last:
        _warn(f"These are the last weights. For the best ones, pass ckpt_path={best!r}.")


def _warn(message: str) -> None:
    warnings.warn(message, EvalkitWarning, stacklevel=3)
