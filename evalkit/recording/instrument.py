"""What an instrument is, what it is given, and where it puts what it saw."""

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar, Protocol, TypeAlias

from evalkit.base.errors import EvalkitWarning
from evalkit.base.text import shortened
from evalkit.recording.devices import Devices
from evalkit.recording.loop_log import LoopLog, Site
from evalkit.recording.passes import FoundPass
from evalkit.recording.positions import Positions
from evalkit.recording.shortage import FailedCall
from evalkit.recording.stacks import StackTable
from evalkit.recording.training import TrainingClock
from evalkit.timing.record import Frame, Record, Repeats, Rows, Stack
from evalkit.timing.recorder import Recorder
from evalkit.timing.track import Probes

Block: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]


class CallKeeper(Protocol):
    """Is shown some model calls, and runs trials on them once the session has ended."""

    def offer(self, site: Site, model: Any, args: Any, kwargs: Any) -> bool:
        """Whether it wants to see the next call from there."""

    def added_to(self, record: Record) -> Record: ...

    def rows_that_fit(self, call: FailedCall, at_most: int) -> int | None:
        """Of a call that ran out of memory. None if it cannot be tried."""


@dataclass
class Context:
    """What the instruments of one profile share."""

    recorder: Recorder
    probes: Probes  # measurements around the calling thread's spans
    stacks: StackTable
    auto: bool
    stop_after: float | None = None
    hang_after: float | None = None
    trials: CallKeeper | None = None
    # Prints the first finding and saves the run so far, for one that may not reach its end.
    alarm: Callable[[], None] = lambda: None
    during_a_hang: Block = contextlib.nullcontext  # from when it is saved until the run goes on
    log: LoopLog = field(default_factory=LoopLog)
    devices: Devices = field(default_factory=Devices)
    # Called on the sampler's thread, with the time and the nanoseconds since the last call.
    on_tick: list[Callable[[int, int], None]] = field(default_factory=list)
    training: TrainingClock = field(default_factory=TrainingClock)
    # Called with the time of each sample, and whether the host was at work of its own.
    on_look: list[Callable[[int, bool], None]] = field(default_factory=list)
    on_stack: list[Callable[[Stack], None]] = field(default_factory=list)  # with each sample's
    memory: tuple[int, int] = (0, 0)  # the last reading of the host's bytes, and the GPUs'
    latest: tuple[Stack, int] = ((), 0)  # the last sample's, and since when all have had it
    worker_stack: Callable[[int], list[Frame]] = lambda _: []  # the last, by a loader's process id
    # Called at the first model call from a place, with its frame, the model, and roles by ids.
    on_site: list[Callable[[Site, FrameType, Any, dict[int, str]], None]] = field(
        default_factory=list
    )


@dataclass
class Draft:
    """A `Record` in the making. Times are `perf_counter_ns`, and labels are process-wide codes."""

    end: int
    final: bool  # or else the run goes on
    caller: Rows  # the calling thread's spans
    passes: list[FoundPass]
    positions: Positions
    batches: Rows
    error: BaseException | None = None  # that ended the run
    device: Rows | None = None  # the spans of the GPUs' lanes
    seen_in_a_loop: Rows | None = None  # when samples found a pass's loop running
    sampled: Rows | None = None  # estimates for the time that they leave uncovered
    cores: dict[int, float] = field(default_factory=dict)  # CPU seconds per second, by label
    gil: dict[int, float] = field(default_factory=dict)  # the share with the GIL taken, by label
    repeats: list[Repeats] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # any others of `Record`

    @property
    def may_wait(self) -> bool:
        """For a GPU. That would stall a run that goes on, and never end in one that hangs."""
        return self.final and "hang" not in self.fields


class Instrument(ABC):
    """Watches one thing. If it fails, the user gets one warning, and their program goes on.

    The session guards its three methods. An instrument's own hooks call `give_up`.
    """

    measures: ClassVar[str]  # completes "The profile will lack ..."
    needs_auto: ClassVar[bool] = False
    goes_first: ClassVar[bool] = False  # as others build on its snapshot
    goes_last: ClassVar[bool] = False  # as it builds on the sampler's

    def __init__(self, context: Context) -> None:
        self.context = context
        self.undo = contextlib.ExitStack()
        self.working = True

    @abstractmethod
    def start(self) -> None:
        """Begin to watch. Whatever has to be undone goes on `self.undo`."""

    @abstractmethod
    def snapshot(self, draft: Draft) -> None:
        """Add what it has seen to `draft`."""

    def stop(self) -> None:
        self.undo.close()

    def give_up(self, error: Exception) -> None:
        if self.working:
            self.working = False
            warn_of_failure(self.measures, error)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(error)


def warn_of_failure(measures: str, error: Exception) -> None:
    message = (
        f"Part of the profiler failed ({type(error).__name__}: {shortened(error, 200)}). Your "
        f"program is not affected, but the profile will lack {measures}."
    )
    try:
        warnings.warn(message, EvalkitWarning, stacklevel=2)
    except EvalkitWarning as warning:  # the program turns warnings into errors
        warnings.showwarning(warning, EvalkitWarning, __file__, 0)
