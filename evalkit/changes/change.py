"""What a `Change` is. Each is one file in `catalog/`, with the change's name."""

import contextlib
import enum
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from evalkit.base.errors import InputError
from evalkit.base.plugins import subclasses_in

if TYPE_CHECKING:
    import torch

    from evalkit.data.plans import Plan

Call = Callable[[Any, Any], Any]  # (model, inputs) -> output
Options = dict[str, Any]  # values by the name of a change. None takes one back.
_CATALOG = "evalkit.changes.catalog"


class Alters(enum.IntEnum):
    """The most that a change can do to a run. The last is the likeliest to move a score."""

    TIMING = enum.auto()  # where and when the same work is done
    ROUNDING = enum.auto()  # the order of additions
    BATCHES = enum.auto()  # which samples share a batch, and their order
    PRECISION = enum.auto()  # the outputs, by more than rounding


@dataclass(frozen=True)
class Job:
    """What a change is told of a validation pass, as it runs with the changes so far."""

    model: Any
    device: "torch.device"
    loader: Any
    batch_size: int = 0  # 0 unless the samples can be put into other batches
    samples: int = 0
    length: Callable[[Any], Any] | None = None  # of a sample, if that varies
    batch_seconds: float = 0.0
    with_grad: bool = False


class Seen(NamedTuple):
    """What a change is told of one live call."""

    model: Any
    device: "torch.device"
    inputs: Any  # (args, kwargs)
    output: Any
    seconds: float
    seconds_left: float  # in calls like it, as far as is known


class DoesNotFit(Exception):
    """A change cannot be made to this call. The message says why."""


class Code(NamedTuple):
    """For a loop of one's own, which has `model` and `loader`."""

    before: str = ""
    around: str = "..."  # each model call, which goes in place of the dots


@dataclass(frozen=True)
class Change:
    """One way to make a pass faster. A subclass overrides only what it needs."""

    value: Any

    name: ClassVar[str]  # its field of `Settings`
    default: ClassVar[Any] = None
    alters: ClassVar[Alters]
    phase: ClassVar[str] = "predict"  # that it shortens; "" for all
    order: ClassVar[int] = 100  # one that comes earlier is applied on top of one that comes later
    is_setting: ClassVar[bool] = True  # or else it is no field of `Settings`
    can_be_tuned: ClassVar[bool] = True
    is_usual: ClassVar[bool] = True  # or else `tune` tries it only when it is named
    starts_slowly: ClassVar[bool] = False  # the first time in a process
    kind_of_finding: ClassVar[str] = ""  # that advises it, if that has another name
    separates_rows: ClassVar[bool] = False  # so the model must not mix its samples
    method: ClassVar[str] = "__call__"  # of the model, that `faster` makes it to

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", self.checked(self.value))

    def checked(self, value: Any) -> Any:
        if self.default is False and value is not True:
            raise InputError(f"{self.name} must be True or False, not {value!r}.")
        return value

    def __str__(self) -> str:
        return self.name if self.value is True else f"{self.name}={self.value!r}"

    # When it applies.

    @classmethod
    def why_not(cls, loader: Any) -> str:
        """Why it cannot be made to this loader, and what to do. Nothing, if it can."""
        return ""

    @classmethod
    def values(cls, job: Job) -> Iterable[Any]:
        """Those that are worth a trial."""
        return ()

    @classmethod
    def ladders(cls, job: Job) -> Iterable[Iterable[Options]]:
        """Series of trials. Each is followed only while it gets better."""
        return ([{cls.name: value}] for value in cls.values(job))

    @classmethod
    def for_a_call(cls, seen: Seen) -> Iterable["Change"]:
        """Those that `faster` may try on live calls like this one."""
        return ()

    def is_promising(self, seen: Seen) -> bool:
        """Whether it is so likely to win that it is tried at once, whatever that costs."""
        return False

    @classmethod
    def can_be_replayed(cls) -> bool:
        """Whether model calls alone, without their loader and their metrics, show what it does."""
        return cls.on_call is not Change.on_call or cls.on_plan is not Change.on_plan

    # What it does.

    def on_plan(self, plan: "Plan", source: Any) -> "Plan":
        """For a change that alters the batches. `of_each` reads samples from the source."""
        return plan

    def on_loader(self, loader: Any) -> Any:
        """A changed copy."""
        return loader

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: "torch.device") -> Iterator[Call]:
        """Gives the changed call. After the block, the model and the process are as they were."""
        yield call

    @property
    def needs_a_copy(self) -> bool:
        """Of the loader."""
        return type(self).on_loader is not Change.on_loader

    # How a user makes it.

    def code(self, device: str) -> Code:
        """It does what was measured. A change to the loader needs none, as `rebuild` makes it."""
        return Code()

    def for_good(self, device: str) -> str:
        """How to have it without `faster`."""
        return f"Validate on evalkit.Settings({self.name}={self.value!r}).rebuild(loader)."

    def argument(self, framework: str, device: str) -> str:
        """For Lightning's `Trainer` or for `TrainingArguments`, if it has one that does this."""
        return ""

    def finding(self, job: Job) -> str:
        """The kind of finding that advises it."""
        return self.kind_of_finding or self.name


@functools.cache
def catalog() -> dict[str, type[Change]]:
    kinds = sorted(subclasses_in(_CATALOG, Change), key=lambda kind: kind.order)
    return {kind.name: kind for kind in kinds}


def change_named(name: str, value: Any) -> Change:
    """It imports only that file, which may need no torch."""
    found = vars(importlib.import_module(f"{_CATALOG}.{name}")).values()
    return next(it for it in found if isinstance(it, type) and vars(it).get("name") == name)(value)


def changes_for(options: Mapping[str, Any]) -> list[Change]:
    kinds = (kind for name, kind in catalog().items() if name in options)
    return [kind(options[kind.name]) for kind in kinds if options[kind.name] is not kind.default]


def in_words(changes: Iterable[Change]) -> str:
    """As in "batch_size=8, sorted, bf16"."""
    return ", ".join(map(str, changes))
