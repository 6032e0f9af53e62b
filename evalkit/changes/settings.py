"""`Settings`, and how a list of changes is made to a loader and to a model's calls."""

import contextlib
import dataclasses
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import torch

from evalkit.base.errors import InputError
from evalkit.base.system.files import StrPath, check_replaceable, read_text, write_atomically
from evalkit.changes.change import Call, Change, catalog, changes_for
from evalkit.data.plans import Plan
from evalkit.data.rebuilding import with_loader


class Loop(NamedTuple):
    """A validation loop that `tune` ran."""

    function: str
    loader: str = ""  # in words, if it has one
    caller: str = ""  # the function that `tune` was given, unless that was a lambda
    entry: str = ""  # the same, or the function that a lambda calls


class _Saved(msgspec.Struct):
    format: Literal["evalkit-settings"]
    version: Literal[1]
    settings: dict[str, bool | int | str | None]  # only those that were changed
    checked_in: tuple[Loop, ...] = ()


_Fields: Any = dataclasses.make_dataclass(
    "_Fields",
    [(it.name, Any, it.default) for it in catalog().values() if it.is_setting],
    namespace={"__module__": __name__},
    frozen=True,
    kw_only=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Settings(_Fields):
    """Changes for `evaluate` or `faster`. The model and the loader themselves stay as they are.

    Only a DataLoader can be rebuilt, and over an `IterableDataset` only its batch size can change.
    A subclass has to load the batches of its `batch_sampler`. `checked_in` is filled by `tune`,
    with the loops in which it checked the settings. If there are any, `faster` keeps to those.
    """

    checked_in: tuple[Loop, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        for change in changes_in(self):
            object.__setattr__(self, change.name, change.value)

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{it.name}={it.value!r}' for it in changes_in(self))})"

    def rebuild(self, loader: Any) -> Any:
        """A copy of the loader, of its own class, that gives the batches that `evaluate` would."""
        return rebuilt(loader, self, on_ranks=False)

    def save(self, path: StrPath) -> None:
        """Write JSON, for `load` and for `--faster=FILE`."""
        values = {it.name: it.value for it in changes_in(self)}
        if callable(values.get("sort_by")):
            raise InputError("A function cannot be saved. Use sort_by='length' in its place.")
        check_replaceable(path, "settings file")
        saved = _Saved("evalkit-settings", 1, values, self.checked_in)
        write_atomically(path, msgspec.json.format(msgspec.json.encode(saved)) + b"\n")

    @classmethod
    def load(cls, path: StrPath) -> "Settings":
        """Read what `save` wrote."""
        try:
            saved = msgspec.json.decode(read_text(path, 1 << 20), type=_Saved)
            return cls(**saved.settings, checked_in=saved.checked_in)
        except (msgspec.DecodeError, TypeError, RecursionError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{path} has no settings that this evalkit can read ({error}). Write it with "
                "tuned.settings.save()."
            ) from None


def _as_an_argument(change: type[Change]) -> str:
    text = " ".join(f"{change.name}: {change.__doc__}".split())
    return textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)


Settings.__doc__ = f"{inspect.getdoc(Settings)}\n\nArgs:\n" + "\n".join(
    _as_an_argument(it) for it in catalog().values() if it.is_setting
)


def checked_settings(settings: Any) -> Settings:
    if not isinstance(settings, Settings | None):
        raise InputError(f"settings must be an evalkit.Settings(...), not {settings!r}.")
    return settings or Settings()


def settings_of(changes: Sequence[Change]) -> Settings:
    return Settings(**{it.name: it.value for it in changes if it.is_setting})


def changes_in(settings: Settings) -> list[Change]:
    return changes_for(vars(settings))


def rebuilt(batches: Any, settings: Settings, on_ranks: bool) -> Any:
    changes = [it for it in changes_in(settings) if it.needs_a_copy]

    def changed(loader: Any) -> Any:
        for change in reversed(changes):
            if reason := change.why_not(loader):
                raise InputError(f"{change.name} cannot be changed. {reason}")
            loader = change.on_loader(loader)
        return loader

    return with_loader(batches, changed, on_ranks) if changes else batches


def planned(changes: Sequence[Change], plan: Plan, source: Any) -> Plan:
    for change in reversed(changes):
        plan = change.on_plan(plan, source)
    return plan


@contextlib.contextmanager
def applied(
    changes: Sequence[Change], model: Any, device: torch.device, call: Call
) -> Iterator[Call]:
    """Gives `call` as it is under the changes."""
    with contextlib.ExitStack() as undo:
        for change in reversed(changes):
            call = undo.enter_context(change.on_call(call, model, device))
        yield call
