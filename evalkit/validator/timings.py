"""The numbers about validation's time that every integration sends to its framework's loggers."""

import contextlib
import time
from collections.abc import Iterator

from evalkit.report.profile import Profile, record_of


class Timings:
    def __init__(self, is_training: bool = False) -> None:
        self._began = time.perf_counter() if is_training else None
        self._paused = 0.0  # seconds for which training has waited for validation

    def training_began(self) -> None:
        self._began, self._paused = time.perf_counter(), 0.0

    def training_ended(self) -> None:
        self._began = None

    def add_pause(self, seconds: float) -> None:
        self._paused += seconds

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """A pause inside another counts once."""
        began, before = time.perf_counter(), self._paused
        yield
        self._paused = before + time.perf_counter() - began

    def of(self, profile: Profile, prefix: str = "") -> dict[str, float]:
        """One validation's seconds, in all and by phase, and the share of training so far."""
        numbers = {"total": profile.wall, **profile.seconds}
        if faster := record_of(profile).faster:
            numbers["saved_by_faster"] = faster.saved
        if self._began is not None:
            numbers["share_of_training"] = self._paused / (time.perf_counter() - self._began)
        return {prefix + name: value for name, value in numbers.items()}
