"""`--faster`, for a script or a cell. This imports torch only when the program does."""

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

from evalkit.base.patches import when_imported


@contextlib.contextmanager
def speeding_up(settings: Any, owner: FrameType) -> Iterator[None]:
    """`owner` runs the program, which may set the environment before it imports torch."""

    def begin() -> None:
        from evalkit.changes.settings import checked_settings
        from evalkit.trials.faster.run import Run

        undo.enter_context(Run(checked_settings(settings), owner=owner))

    with contextlib.ExitStack() as undo, when_imported("torch", begin):
        yield


def settings_in(file: str) -> Any:
    if not file:
        return None
    from evalkit.changes.settings import Settings

    return Settings.load(file)
