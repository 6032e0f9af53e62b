"""The immutable record of a run, from which every view is derived.

These classes are also the schema of the saved format: add fields with defaults, and rename none.
"""

import re
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

STANDARD_PHASES = ("scorer-init", "data", "predict", "truth", "accumulate", "compute", "wait")
UNACCOUNTED = "unaccounted"
TRAINING = "training"
FOLDERS_LEFT_OUT = "..."  # begins a path in a saved profile
CALLER = 0  # the lane of the calling thread
SAMPLE_SECONDS = 0.01  # between two looks at the calling thread's stack
TRIAL_SECONDS = 30  # for all trials of a run

# Times are nanoseconds since the run began. `own` leaves out nested spans.
SPAN = np.dtype(
    [
        ("lane", "i4"),
        ("label", "i4"),
        ("depth", "i4"),
        ("start", "i8"),
        ("end", "i8"),
        ("own", "i8"),
    ],
    align=True,
)
# A row for each batch of each validation pass. `samples` is 0 where it is not known.
BATCH = np.dtype(
    [(name, "i8") for name in ("validation", "samples", "start", "end", "memory", "device_memory")]
)
Rows: TypeAlias = NDArray[Any]

Amount = Annotated[float, Meta(ge=0, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Stack = tuple[Count, ...]  # indices into `Record.frames`, outermost first
LaneKind = Literal["caller", "thread", "process", "gpu", "rank"]


class Spans:
    """A read-only table of spans, ordered by lane and then by start."""

    DTYPE = SPAN

    def __init__(self, rows: Rows) -> None:
        lane, start = rows["lane"], rows["start"]
        later = (lane[1:] > lane[:-1]) | ((lane[1:] == lane[:-1]) & (start[1:] > start[:-1]))
        self.rows = rows if later.all() else rows.take(np.lexsort((rows["depth"], start, lane)))
        self.rows.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spans) and np.array_equal(self.rows, other.rows)


class Batches:
    """A read-only table of batches, in order."""

    DTYPE = BATCH

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.rows.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batches) and np.array_equal(self.rows, other.rows)


class Label(Struct, frozen=True):
    phase: str
    name: str = ""  # the metric, or what was waited for
    source: Literal["explicit", "recognised", "sampled"] = "explicit"

    @property
    def function(self) -> str:
        """The name of a library's function, which is stored as "f1_score()", or else nothing."""
        return self.name.removesuffix("()") if self.name.endswith("()") else ""


IMPORTS = Label("imports", source="sampled")
START_UP = Label("start-up", source="sampled")  # of a script, and loading a model
PROFILER = Label("profiler", source="sampled")  # evalkit's own recording


class Lane(Struct, frozen=True):
    """In a profile of several ranks, a name is "rank 2", or "rank 2: worker 0" for its others."""

    name: str
    kind: LaneKind

    def on_rank(self, index: int) -> "Lane":
        if self.kind == "caller":
            return Lane(f"rank {index}", "rank")
        return Lane(f"rank {index}: {self.name}", self.kind)

    @property
    def rank(self) -> int | None:
        """The rank that it is named after."""
        named = re.match(r"rank ([0-9]{1,9})(:|$)", self.name)
        return int(named[1]) if named else None


class Total(Struct, frozen=True):
    """Spans of one lane and label, summed."""

    lane: Count
    label: Count
    count: Count
    seconds: Amount


class Machine(Struct, frozen=True):
    cpu: str
    cores: Positive
    torch_threads: Positive
    gpu: str = ""
    torch: str = ""
    python: str = ""
    features: tuple[str, ...] = ()  # of the GPU in use, or else the CPU: "bf16" and the like
    spare_gpus: Count = 0  # that no rank on this machine uses


class Load(Struct, frozen=True):
    """How hard the process worked while the calling thread was in one label."""

    label: Count
    cores: Amount  # CPU seconds per second
    gil: Amount | None  # the share of that time in which the GIL was taken


class Frame(Struct, frozen=True):
    file: str
    line: Count
    function: str
    source: str = ""
    library: bool = False  # installed code, which users do not edit
    role: str = ""  # the phase that this function was recognised as
    module: str = ""
    submodule: str | None = None  # for a call of a torch module, its path; `function` is its class


class Sample(Struct, frozen=True):
    stack: Stack
    phase: str
    seconds: Amount
    seen: tuple[Amount, Amount] | None = None  # first and last, in seconds since the run began


class Padding(Struct, frozen=True):
    """Tokens in a sample of the batches."""

    real: Count
    padded: Count  # as they were given
    to_longest: Count  # if each batch were padded to its longest sequence
    if_sorted: Count  # and the samples were sorted by length first
    width: Count = 0  # of every batch, if they all have the same
    shows: Literal["", "no mask", "no positions"] = ""  # why the outputs may depend on the padding
    is_packed: bool = False  # before its recurrent layers, which then only take more steps


class Decoding(Struct, frozen=True):
    """Model calls that each add one token to some sequences."""

    tokens: Amount  # of a sequence, that a call gets on average: 1 with a cache
    several: bool  # it starts again, on other sequences
    rows: Count = 0  # of one step, with every beam
    share: Amount | None = None  # of the calls' time, if each has a whole loop inside
    is_installed: bool = False  # the loop is a library's


class Frozen(Struct, frozen=True):
    """Modules that give the same outputs for the same inputs, pass after pass."""

    module: str  # the largest
    share: Amount  # of the calls' time


class Option(Struct, frozen=True):
    """An argument or an attribute that a user can set."""

    owner: str
    name: str
    value: str  # empty if it may be a secret. For a collection of callbacks, the one that ran.
    # A switch is a test that is known to go the other way with the value `off`.
    how: Literal["switch", "period", "test", "bound", "limit", "callback", "named"]
    off: str = ""
    frames: Stack = ()  # it controls the samples that have all of these
    added: Stack = ()  # the line that added a callback
    alone: bool = False  # a switch guards one call, whose result is not used

    def __str__(self) -> str:
        name = f"{self.owner}.{self.name}" if self.owner else self.name
        if self.owner.endswith("()"):
            return f"{self.owner[:-1]}{self.name}={self.value or '...'})"
        if self.how == "callback":
            return f"{self.value} in {name}"
        return f"{name} = {self.value}" if self.value else name


class ModelCalls(Struct, frozen=True):
    """The outermost model calls, other than for training, that came from one place."""

    stack: Stack
    calls: Count
    seconds: Amount
    with_grad: bool
    train_mode: bool
    repeats: Count  # calls on the input that the previous call, from elsewhere, had just seen
    output_bytes: Count
    model: str = ""
    rows: Count = 0  # of their first argument, summed
    most_rows: Count = 0  # of one call
    device: str = ""
    dtype: str = ""  # that it computes in
    channels_first: bool = False  # it has 2D convolutions, and does not use channels_last
    padding: Padding | None = None
    repeated: str = ""  # the largest module that ran again
    repeat_seconds: Amount = 0.0
    takes_gradients: bool = False  # with respect to something other than its weights
    autocast_is_off: bool = False  # it is called in a block that turns autocast off
    decoding: Decoding | None = None
    head: str = ""  # the layer that scores a whole vocabulary at every position
    frozen: Frozen | None = None
    carries_state: bool = False  # a call is given what the last one gave
    is_ragged: bool = False  # the rows of different calls have different shapes
    first_is_largest: bool = False
    lacks_targets: bool = False  # its loader's batches have only its inputs
    layers: tuple[str, ...] = ()  # the classes of its modules that have weights

    @property
    def is_a_step(self) -> bool:
        """Of a decoding loop, and not the whole of one."""
        return self.decoding is not None and self.decoding.share is None


class Trial(Struct, frozen=True):
    """Some model calls, replayed with a change."""

    kind: str  # of the finding that would advise it; empty for a note about all
    speedup: Annotated[float, Meta(gt=0, le=1e18)] | None = None
    output_change: Amount | None = None  # as a share of the largest output
    note: str = ""  # why there is no speed-up to report, or why the outputs changed
    value: int | str = ""  # of the change, if it has one to choose
    calls: tuple[Count, ...] = ()  # which of `Record.model_calls` it stands for; else the busiest
    fails: bool = False  # the model raises an error with the change


class Applied(Struct, frozen=True):
    """What `faster` did with one change, for one model or loader."""

    change: str
    target: str
    status: Literal["kept", "dropped", "left alone"]
    calls: Count = 0  # or batches, that the loop got from it
    seconds: Amount = 0.0  # that it saved
    checks: Count = 0
    difference: Amount = 0.0  # the largest in a check, as a share of the largest output
    note: str = ""  # how to have it for good, or why it is not used
    kind: str = ""  # of the finding that would advise it


class Faster(Struct, frozen=True):
    changes: tuple[Applied, ...]
    seconds: Amount  # of the model calls and the loading that it watched, with the checks
    cost: Amount  # of the checks and the trials

    @property
    def saved(self) -> float:
        return sum(it.seconds for it in self.changes) - self.cost


class Pass(Struct, frozen=True):
    """One validation pass."""

    batches: Count
    stack: Stack  # of the model call that begins a batch
    expected: Count | None = None  # the loader's length
    batch_size: Count = 0  # of its loader
    collates: bool = False  # with a function of its own, which may pad the samples
    drops_last: bool = False
    reads_ahead: bool = False  # each batch is fetched before the model gets the one before it
    name: str = ""  # in its framework's terms, such as "epoch 3"


class Growth(Struct, frozen=True):
    """Memory that grows from batch to batch."""

    where: Literal["host", "device"]
    per_batch: Amount  # bytes
    batches: Count  # in the whole pass
    at_end: Count  # bytes in use after them
    stack: Stack = ()  # the line that keeps it
    variable: str = ""
    what: Literal["outputs", "views", "graph", "metric"] = "outputs"  # is kept in that variable
    so_far: Count = 0  # bytes


class Shortage(Struct, frozen=True):
    """How validation ran out of memory, or is about to."""

    where: Literal["host", "device"]
    stack: Stack
    in_use: Count  # bytes
    lacking: Count = 0  # beyond what was free, or 0 if that is not known
    rows: Count = 0  # of the batch, or 0 if it was not working on one
    batch_size: Count = 0  # of its loader
    with_grad: bool = False
    fits: Count = 0  # rows, or 0 if even one is too many
    was_tried: bool = False  # or else `fits` is an estimate


class Memory(Struct, frozen=True):
    host_peak: Count
    device_peak: Count
    growth: tuple[Growth, ...] = ()


class Standing(Struct, frozen=True):
    """What one rank, or the only process, is doing."""

    rank: Count
    # "moving" has made progress of late, and "working" uses the CPU. "silent" sends no word.
    state: Literal["moving", "working", "collective", "loader", "device", "idle", "left", "silent"]
    batches: Count = 0  # of the pass in which a rank is stuck, or else of its latest
    in_the_loop: bool = False
    line: Frame | None = None  # the user's
    call: str = ""  # the collective, or the error that it left with
    through: str = ""  # the library between that line and that call
    worker: Count | None = None  # of the loader, that keeps it waiting
    worker_state: Literal["", "working", "idle", "stopped", "dead"] = ""
    worker_line: Frame | None = None
    trains: bool = False  # in that pass
    has_more: bool = False  # batches in its loader


class Hang(Struct, frozen=True):
    seconds: Amount  # without progress, when it was seen
    ranks: Annotated[tuple[Standing, ...], Meta(min_length=1)]
    rank: Count = 0  # whose profile this is


class Repeats(Struct, frozen=True):
    """Files opened, slow objects built, or processes started, from one place."""

    kind: Literal["file", "object", "process"]
    stack: Stack
    subject: str
    times: Positive
    again: Count
    most_seconds: Amount | None = None  # that the repeats can have taken, where that is known
    reader: str = ""  # a function that a cache could stand in for, as "module.name"


class LineTime(Struct, frozen=True):
    file: str
    function: str
    line: Count
    source: str
    hits: Count
    seconds: Amount


class Scoring(Struct, frozen=True):
    """How an `AsyncEvaluator` was set up."""

    strategy: str
    workers: Count
    mergeable: tuple[str, ...] = field(name="spread")  # metrics that any worker may update
    in_order: tuple[str, ...] = field(name="replayed")  # metrics that have one worker each
    kinds: dict[str, str]  # metric name to the qualified name of what computes it
    batch_bytes: Count
    reason: str = ""  # why "auto" chose this strategy


class Costs(Struct, frozen=True):
    """Seconds to hand a batch over. The defaults are from benchmarks/forecast.py."""

    thread: Amount = 0.00008
    process: Amount = 0.00025
    prefetch: Amount = 0.00005
    per_byte: Amount = 1 / 5e9
    first_start: Amount = 0.0  # of worker processes, which have to import their libraries


class Feed(Struct, frozen=True):
    """One pass of `prefetch` or `DataWorkers`."""

    name: str
    samples: Count
    seconds: Amount
    blocked_full: Amount
    blocked_empty: Amount
    depth: tuple[tuple[float, Count], ...]  # (seconds since the run began, items queued)


class Record(Struct, frozen=True, kw_only=True):
    wall: Amount
    started: Amount  # seconds since the Unix epoch: the clock that ranks have in common
    machine: Machine
    lanes: tuple[Lane, ...]  # the first is the calling thread, whose phases are the ledger
    labels: tuple[Label, ...]
    spans: Spans
    folded: tuple[Total, ...] = ()  # of the spans that were dropped to bound memory
    loads: tuple[Load, ...] = ()
    frames: tuple[Frame, ...] = ()
    samples: tuple[Sample, ...] = ()
    model_calls: tuple[ModelCalls, ...] = ()
    trials: tuple[Trial, ...] = ()
    trial_seconds: Amount | None = None  # that they took, if they were on
    faster: Faster | None = None
    repeats: tuple[Repeats, ...] = ()
    lines: tuple[LineTime, ...] = ()
    feeds: tuple[Feed, ...] = ()
    scoring: Scoring | None = None
    costs: Costs | None = None
    loader_workers: Count = 0
    queued: Amount = 0.0  # seconds that the threads which outlived the run waited for a core
    ended_by: str = ""  # the exception or signal that cut the run short
    out_of_memory: bool = False
    is_snapshot: bool = False  # the run went on, or was killed, after this was taken
    stopped: bool = False  # by `--stop-after`
    shortage: Shortage | None = None
    hang: Hang | None = None
    idle_ranks: Count = 0  # the other ranks, if none of them has validated
    entry: Literal["python", "script", "cell", "evaluate"] = "python"  # how it was started
    passes: tuple[Pass, ...] = ()
    batches: Batches | None = None
    memory: Memory | None = None
    worker_frames: tuple[Frame, ...] = ()  # of DataLoader workers
    worker_samples: tuple[Sample, ...] = ()
    scores: dict[str, float] = {}  # those that are one number, where evalkit computed them
    directions: dict[str, int] = {}  # but for counts: 1 if more is better, -1 if less is, or 0
    system_share: Amount = 0.0  # of the CPU time in `predict`, what the operating system took
    command: str = ""
    commit: str = ""
    options: tuple[Option, ...] = ()
    variables: dict[str, str] = {}  # the user's names for the "model", "loader" and "dataset"
    redacted: bool = False  # what may be a secret has been taken out
