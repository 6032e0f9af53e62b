"""`timed`: the phases of a validation run, as `with` blocks and as wrappers."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, ParamSpec, TypeVar, cast

from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import Passthrough
from evalkit.timing.labels import code_of, printable
from evalkit.timing.record import UNACCOUNTED, Label
from evalkit.timing.recorder import ROUTE

P = ParamSpec("P")
T = TypeVar("T")


class Phase:
    """Times a block or a function while `profiling()` runs, and otherwise does nothing."""

    __slots__ = ("code", "label")

    def __init__(self, phase: str, name: str = "") -> None:
        self.label = Label(printable(phase), printable(name))
        self.code = code_of(self.label)

    def __enter__(self) -> None:
        if (local := ROUTE.local) is not None:
            local.track.enter(self.code)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if (local := ROUTE.local) is not None:
            local.track.exit(self.code)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        if not callable(function):
            raise InputError(
                f"{self!r} wraps a function, and was given a {type(function).__name__}. "
                f"Pass the function without calling it, or use `with {self!r}:`."
            )

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        def generate(*args: P.args, **kwargs: P.kwargs) -> Any:
            return (yield from _resumptions(self, cast(Any, function(*args, **kwargs))))

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return functools.wraps(function, updated=())(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return Phase, (self.label.phase, self.label.name)

    def __repr__(self) -> str:
        return f"timed.phase({self.label.phase!r})"


def _resumptions(phase: Phase, generator: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    """Delegate to `generator`, timing it only while it runs."""
    resume: Callable[[Any], Any] = generator.send
    value: Any = None
    while True:
        try:
            with phase:
                item = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = generator.send, (yield item)
        except GeneratorExit:
            generator.close()
            raise
        except BaseException as error:
            resume, value = generator.throw, error


DATA = Phase("data")
LOADER_START = Phase("data", "start-up")


class TimedBatches(Passthrough[T]):
    """An iterable whose every fetch is timed as `data`."""

    @property
    def source(self) -> Iterable[T]:
        return self._wrapped

    def _iterate_over(self, source: Iterable[T]) -> Iterator[T]:
        with LOADER_START:
            iterator = iter(source)
        while True:
            try:
                with DATA:
                    batch = next(iterator)
            except StopIteration:
                return
            yield batch


class SizedTimedBatches(TimedBatches[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self.source))


class Timed:
    """The standard phases. Each is a `with` block, a wrapper and a decorator.

    Outside `profiling()` they do nothing. A nested phase's time is taken out of its parent's. To
    time a generator, wrap its function: a `with` block inside it stays open while it is suspended.
    The phases also show in `torch.profiler` while that runs.
    """

    scorer_init = Phase("scorer-init")
    predict = Phase("predict")
    truth = Phase("truth")
    accumulate = Phase("accumulate")
    compute = Phase("compute")

    def batches(self, source: Iterable[T]) -> TimedBatches[T]:
        """`source`, with the wait for each batch timed as `data`."""
        return (SizedTimedBatches if isinstance(source, Sized) else TimedBatches)(source)

    def phase(self, name: str) -> Phase:
        """A phase of your own, which gets its own row in the ledger."""
        if not isinstance(name, str) or not name or name == UNACCOUNTED:
            raise InputError(
                f"A phase needs a name other than {UNACCOUNTED!r}, as in timed.phase('decode'), "
                f"not {name!r}."
            )
        return _user_phase(name)


_user_phase = functools.lru_cache(maxsize=1024)(Phase)
timed = Timed()


class Wait:
    """What the calling thread can be blocked on. Findings tell these apart."""

    start = Phase("wait", "worker start-up")
    stop = Phase("wait", "worker shut-down")
    full = Phase("wait", "backlog full")
    drain = Phase("wait", "workers finishing")
    empty = Phase("wait", "queue empty")
    queue_full = Phase("wait", "queue full")
    device = Phase("wait", "device")
    ranks = Phase("wait", "ranks")
    weights = Phase("wait", "copying weights")
    validator = Phase("wait", "validator")


# evalkit's own work on a batch, which is kept apart from the metrics' time.
PACKING = Phase("accumulate", "(packing)")  # taking it apart into arrays and the rest
HAND_OVER = Phase("accumulate", "(hand-over)")  # to a worker, a rank or another device
COPIES = Phase("accumulate", "(copies)")  # one for each metric, wherever that runs
SHRINKING = Phase("accumulate", "(shrinking)")  # by the metrics, before it is copied
SAMPLE_NOTES = Phase("accumulate", "(intervals)")  # what intervals and cases keep of each batch
OVERHEAD = frozenset(it.label for it in (PACKING, HAND_OVER, COPIES, SHRINKING, SAMPLE_NOTES))
INTERVALS = Phase("compute", "(intervals)")  # the scores without each block
