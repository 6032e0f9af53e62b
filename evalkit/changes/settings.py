"""`Settings`, and how a list of changes is made to a loader and to a model's calls."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.changes.change import Call, Change, catalog, changes_for
from evalkit.data.plans import Plan
from evalkit.data.rebuilding import with_loader

_Fields: Any = dataclasses.make_dataclass(
    "_Fields",
    [(it.name, Any, it.default) for it in catalog().values() if it.is_setting],
    namespace={"__module__": __name__},
    frozen=True,
    kw_only=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Settings(_Fields):
    """Changes for one `evaluate`. The model and the loader themselves stay as they are."""

    def __post_init__(self) -> None:
        for change in changes_in(self):
            object.__setattr__(self, change.name, change.value)

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{it.name}={it.value!r}' for it in changes_in(self))})"

    def rebuild(self, loader: Any) -> Any:
        """A copy of the loader, of its own class, that gives the batches that `evaluate` would."""
        return rebuilt(loader, self, on_ranks=False)


Settings.__doc__ = f"{Settings.__doc__}\n\n    Args:" + "".join(
    f"\n        {it.name}: {it.__doc__}" for it in catalog().values() if it.is_setting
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
