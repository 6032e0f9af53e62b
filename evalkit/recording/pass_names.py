"""What a framework's user calls a validation pass."""

from types import FrameType
from typing import Any

_LIGHTNING = tuple(
    f"{it}.loops.evaluation_loop" for it in ("lightning.pytorch", "pytorch_lightning")
)


def name_of_pass(loader: Any, frame: FrameType | None) -> str:
    """As in "epoch 3, dataloader 1", for a loader that `frame` starts. Empty if it has none."""
    while frame is not None and frame.f_globals.get("__name__") not in _LIGHTNING:
        frame = frame.f_back
    trainer = getattr(frame.f_locals.get("self"), "trainer", None) if frame else None
    if trainer is None:
        return ""
    parts = []
    if trainer.sanity_checking:
        parts.append("sanity check")
    elif trainer.state.fn == "fit":
        parts.append(f"epoch {trainer.current_epoch}")
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(loaders, list | tuple) and len(loaders) > 1:
        parts += [f"dataloader {at}" for at, it in enumerate(loaders) if it is loader][:1]
    return ", ".join(parts)
