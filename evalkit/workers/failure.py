"""An exception in a form that is sure to reach the caller."""

import contextlib
import traceback
from dataclasses import dataclass

from evalkit.base.errors import BackgroundError, background_error
from evalkit.workers import pickling

_MAX_PICKLE = 4 << 20


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"


@dataclass(frozen=True)
class Failure:
    summary: str
    trace: str
    pickled: bytes | None
    raised_in: str = ""  # the module

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled, cause = None, error
        while isinstance(cause, BackgroundError) and cause.__cause__:  # a pickle would drop it
            cause = cause.__cause__
        with contextlib.suppress(Exception):
            pickled = pickling.dumps(cause)
        trace = "".join(clip(part, 2000) for part in traceback.format_exception(error))
        modules = [
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        return cls(
            describe(error),
            clip(trace, 12_000),
            pickled if pickled and len(pickled) < _MAX_PICKLE else None,
            str(modules[-1]) if modules else "",
        )

    def original(self) -> BaseException | None:
        """The exception itself, if it survives unpickling."""
        with contextlib.suppress(Exception):
            error = pickling.loads(self.pickled or b"")
            return error if isinstance(error, BaseException) else None
        return None

    def message(self, context: str) -> str:
        return f"{context}: {self.summary}\n\n{self.trace}"

    def error(self, context: str) -> BackgroundError:
        return background_error(self.message(context), self.original())


def describe(error: BaseException) -> str:
    try:
        text = clip(str(error), 1000)
    except Exception:
        text = "(its message cannot be shown)"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
