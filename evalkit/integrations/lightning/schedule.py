"""When Lightning would validate. Its own loop is asked, as if its validation were turned on."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from evalkit.base.patches import instead, set_to


def after_each_batch(
    trainer: Any, act: Callable[[Any, bool], None]
) -> contextlib.AbstractContextManager[None]:
    """Calls `act(trainer, is_due)` where Lightning validates: after every hook of the batch."""
    loop = trainer.fit_loop.epoch_loop

    def on_advance_end(original: Callable[..., None], fetcher: Any) -> None:
        with set_to(loop, "_should_check_val_epoch", lambda: _is_the_epoch_due(trainer)):
            is_due = loop._should_check_val_fx(fetcher)
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            is_due = trainer.strategy.broadcast(is_due)  # the ranks' clocks differ
        act(trainer, is_due)
        original(fetcher)
        if is_due:
            trainer._last_val_time = time.monotonic()

    return instead(loop, "on_advance_end", on_advance_end)


def is_due_at_the_epochs_end(trainer: Any) -> bool:
    interval = getattr(trainer, "val_check_interval", None)  # an interval of time has none
    return isinstance(interval, float) and interval == 1 and _is_the_epoch_due(trainer)


def _is_the_epoch_due(trainer: Any) -> bool:
    return (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
