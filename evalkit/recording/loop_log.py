"""What the hooks on model calls and DataLoaders write down. `passes.py` reads it afterwards.

Snapshots read it from other threads. Give NumPy a slice of an array, as one in use cannot grow.
"""

import threading
from array import array
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from evalkit.timing.record import Stack

MAX_EVENTS = 2**21  # model calls, and fetches of one pass; later ones are only timed


class TimeIsUp(BaseException):
    """Ends a program for `--stop-after`. It is no `Exception`, so that handlers let it pass."""


@dataclass(slots=True, eq=False)
class Site:
    """A place from which a model is called, in one mode."""

    index: int
    stack: Stack
    in_metric: bool  # as the network inside FID is
    with_grad: bool
    train_mode: bool
    inputs: Any  # what was seen of its arguments
    rows: int = 0  # of the last call
    all_rows: int = 0
    calls: int = 0
    nanoseconds: int = 0
    output_bytes: int = 0
    trains: bool = False
    may_train: bool = False  # gradients are on, and the model is in train mode
    position: int | None = None  # in `Record.model_calls`, once it is there

    @property
    def validates(self) -> bool:
        """A guess while the run goes on. A few calls show whether it trains."""
        return not self.trains and (not self.may_train or self.calls > 2)


@dataclass(slots=True, eq=False)
class LoaderPass:
    started: int
    length: int | None = None  # in batches
    batch_size: int | None = None
    samples: int | None = None
    workers: int = 0
    key: int = 0  # the same for each pass of one loader
    collates: bool = False  # in a way of its own
    drops_last: bool = False
    fields: Counter[Any] = field(default_factory=Counter)  # of its first batch
    on_device: bool = False  # that batch is
    dataset: int = 0  # its id
    number: int = 0  # of that loader's passes before this one
    name: str = ""
    stack: Stack = ()  # of a fetch
    fetches: "array[int]" = field(default_factory=lambda: array("q"))  # when each began
    ended: int = 0
    is_split: bool = False  # its sampler gives only a part of the dataset
    iterator: Callable[[], Any] = lambda: None  # a weak reference


class LoopLog:
    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()  # None once the profile has ended
        self.busy = False  # inside a model call or a fetch
        self.sites: list[Site] = []
        self.calls = array("q")  # start, end, site and rows of each outermost model call
        self.loaders: list[LoaderPass] = []
        self.loader: LoaderPass | None = None  # that gave the last batch
        self.in_loader = False
        self.fetched_at: int | None = None  # of a batch that no model has been called on yet
        self.last_site: Site | None = None
        self.looked_at: Site | None = None  # the last of those whose arguments were seen
        self.collectives = 0
        # The latest that a GPU runs, each with its number.
        self.queued_collectives: deque[tuple[int, Stack]] = deque(maxlen=64)
        self.logged_syncs: dict[str, Stack] = {}  # by a name that the line has on every rank
        # Run once on the calling thread, with its frame, before the next batch. They may raise.
        self.before_next_batch: list[Callable[[FrameType], None]] = []
        # The same before the next model call, when a framework's step is on the stack too.
        self.before_next_call: list[Callable[[FrameType], None]] = []

    @property
    def call_count(self) -> int:
        return len(self.calls) // 4

    @property
    def validating(self) -> bool:
        """A guess while the run goes on. With gradients on, a few calls show if it trains."""
        site = self.last_site
        return site is not None and not site.trains and (not site.with_grad or site.calls > 2)

    @property
    def is_training(self) -> bool:
        return self.in_loader and self.last_site is not None and self.last_site.trains

    def run_what_is_due(self, frame: FrameType) -> None:
        while self.before_next_batch:
            self.before_next_batch.pop()(frame)
