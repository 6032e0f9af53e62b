"""One progress bar at a time, as text that updates in place in a terminal and in JupyterLab."""

import os
import sys
import threading
from typing import Any, ClassVar, Self

from evalkit.base.text import visible


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """`show=None` shows it to a person, once the work has taken half a second.

    A bar inside another is not drawn.
    """

    _drawn: ClassVar[Any] = None

    def __init__(self, description: str, total: int | None, unit: str, show: bool | None) -> None:
        self._bar: Any = None
        self._options: dict[str, Any] = {"desc": description, "total": total, "unit": unit}
        self._show = show

    def __enter__(self) -> Self:
        notebook = in_notebook()
        watched = notebook or (sys.stderr is not None and sys.stderr.isatty())
        wanted = (
            self._show if self._show is not None else watched and not os.getenv("EVALKIT_QUIET")
        )
        if wanted and Progress._drawn is None:
            from tqdm import tqdm

            class Bar(tqdm):  # type: ignore[type-arg]
                monitor_interval = 0  # its thread would outlive us

            # tqdm's default lock is a semaphore, which can start a resource tracker.
            Bar.set_lock(threading.RLock())
            self._bar = Progress._drawn = Bar(
                **self._options,
                file=sys.stdout if notebook else sys.stderr,  # a notebook paints stderr red
                delay=0 if self._show else 0.5,
                leave=False,
                miniters=0,
                ncols=110 if notebook else None,
            )
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._bar is not None:
            Progress._drawn = None
            self._bar.close()

    @property
    def visible(self) -> bool:
        return self._bar is not None

    def expect(self, total: int | None) -> None:
        if self._bar is not None:
            self._bar.total = total

    def reach(self, done: int, note: str | None = None) -> None:
        if self._bar is not None:
            if note is not None:
                self._bar.set_postfix_str(visible(note), refresh=False)
            self._bar.update(done - self._bar.n)
