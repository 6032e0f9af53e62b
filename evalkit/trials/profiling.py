"""`profiling()`: a recording session, and the trials that may follow it. This imports no torch."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from evalkit.base import clock
from evalkit.base.checks import duration
from evalkit.base.errors import InputError
from evalkit.recording.loop_log import Site
from evalkit.recording.session import Session
from evalkit.recording.shortage import FailedCall
from evalkit.timing.lines import LineTracer
from evalkit.timing.record import Record

if TYPE_CHECKING:
    from evalkit.trials.kept_calls import KeptCalls


def profiling(
    *,
    auto: bool = True,
    lines: Iterable[Any] = (),
    trials: bool = False,
    hang_after: float | None = None,
) -> Session:
    """Profile a `with` block. The `Profile` that it gives can be read once the block has ended.

    Args:
        auto: Also profile code without `timed` phases. The validation passes are found from the
            model calls, and a stack sampler gives the rest of the time its phase. For the block, it
            wraps module calls, DataLoaders, `open` and process starts, handles SIGURG if your
            program does not, and shortens Python's thread switch interval.
        lines: Functions, methods, classes or models to time line by line, in workers too, but not
            on ranks. That slows them, and so inflates their phases.
        trials: When the block ends, replay a few model calls to measure what each change would
            save. It keeps copies of their inputs, within 256 MB. There is no trial after an
            exception, on ranks, or for a model that is compiled, in train mode or has effects.
        hang_after: Explain a run that makes no progress for this many seconds, while it hangs, and
            save its profile so far in the working folder. A native call that never gives up the GIL
            is reported only by other ranks.

    Without a DataLoader, batches are told by the order of the model calls. On a GPU, a long native
    call on the CPU that overlaps the kernels can look like `wait`. Files that native code opens,
    such as HDF5, are not seen. Host memory is the resident size, so growth into memory that was
    freed earlier is not seen either.
    """
    targets = [lines] if callable(lines) or isinstance(lines, str) else list(lines)
    if trials and not auto:
        raise InputError("trials=True replays the model calls that auto=True finds. Use both.")
    if (hang_after := seconds_for_a_hang("hang_after", hang_after)) and not auto:
        raise InputError("hang_after reads the stacks that auto=True samples. Use both.")
    tracer = LineTracer(targets) if targets else None
    return Session(auto, tracer, trials=Trials() if trials else None, hang_after=hang_after)


def seconds_for_a_hang(name: str, value: object) -> float | None:
    if (seconds := duration(name, value)) == 0:
        raise InputError(f"{name} must be more than 0 seconds. To watch for no hang, leave it out.")
    return seconds


class Trials:
    """Keeps some of a session's model calls, and replays them when it has ended."""

    @functools.cached_property
    def _kept(self) -> "KeptCalls":
        from evalkit.trials.kept_calls import KeptCalls

        return KeptCalls()

    def offer(self, site: Site, model: Any, args: Any, kwargs: Any) -> bool:
        return self._kept.offer(site, model, args, kwargs)

    def added_to(self, record: Record) -> Record:
        if (kept := vars(self).pop("_kept", None)) is None:
            return record
        from evalkit.trials.schedule import trials_for

        began, trials = clock.now(), tuple(trials_for(record, kept))
        return replace(record, trials=trials, trial_seconds=clock.now() - began)

    def rows_that_fit(self, call: FailedCall, at_most: int) -> int | None:
        from evalkit.trials.smaller_call import rows_that_fit

        return rows_that_fit(call, self._kept.sites.get(call.site), at_most)
