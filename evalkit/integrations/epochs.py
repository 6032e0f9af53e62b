"""What the ignite and Lightning integrations share: a loop that is only seen through events."""

import contextlib
from typing import Any

from evalkit.recording.session import profiling
from evalkit.report.profile import Profile
from evalkit.timing.phases import Phase


class EpochTimer:
    """A profile for each validation run, with phases that one event opens and the next closes."""

    def __init__(self) -> None:
        self.profiles: list[Profile] = []
        self._run = contextlib.ExitStack()
        self._phase = contextlib.ExitStack()

    def begin(self) -> None:
        self.end()
        session = profiling()
        profile = session.__enter__()
        self._run.callback(self.profiles.append, profile)
        self._run.push(session)

    def switch(self, phase: Phase | None) -> None:
        self._phase.close()
        if phase is not None:
            self._phase.enter_context(phase)

    def end(self) -> None:
        self._phase.close()
        self._run.close()


def as_arguments(output: Any) -> tuple[Any, ...]:
    return tuple(output) if isinstance(output, tuple | list) else (output,)
