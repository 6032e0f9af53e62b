"""`Settings`: how `evaluate` batches the samples and runs the model."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.changes import speed_ups
from evalkit.changes.caches import restoring_caches

Call = Callable[[Any, Any], Any]  # (model, inputs) -> output


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """Changes for one `evaluate`. The model and the loader themselves stay as they are.

    Args:
        batch_size: For a copy of the DataLoader, with the same samples and collate function.
        sort_by: `sample -> length`. The longest come first, and each sample is read once more.
        loader_workers: The copy's `num_workers`.
        precision: "bf16" or "fp16" for autocast, or "tf32". It changes the outputs slightly.
            Tensors that the model caches under it are dropped afterwards.
        channels_last: Use that memory format for 2D and 3D convolutions.
        compile: Use `torch.compile`.
    """

    batch_size: int | None = None
    sort_by: Callable[[Any], Any] | None = None
    loader_workers: int | None = None
    precision: str | None = None
    channels_last: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("loader_workers", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        if self.sort_by is not None and not callable(self.sort_by):
            raise InputError(
                "sort_by must be a function of one sample, such as "
                f"lambda sample: len(sample['input_ids']), not {self.sort_by!r}."
            )
        if self.precision is not None:
            one_of("precision", self.precision, speed_ups.PRECISIONS)
        for name in ("channels_last", "compile"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}.")

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{k}={v!r}' for k, v in changes_in(self).items())})"


def checked_settings(settings: Any) -> Settings:
    if not isinstance(settings, Settings | None):
        raise InputError(f"settings must be an evalkit.Settings(...), not {settings!r}.")
    return settings or Settings()


def changes_in(settings: Settings) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    values = ((it, getattr(settings, it.name)) for it in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value is not field.default}


def in_words(changes: dict[str, Any]) -> str:
    """As in "sorted, batch_size=8, bf16"."""

    def word(name: str, value: Any) -> str:
        short = {"sort_by": "sorted", "precision": value}
        return short.get(name) or (name if value is True else f"{name}={value!r}")

    return ", ".join(word(name, value) for name, value in changes.items())


@contextlib.contextmanager
def applied(settings: Settings, model: Any, device: torch.device, call: Call) -> Iterator[Call]:
    """Gives `call` as it is under the model's side of the settings."""
    with contextlib.ExitStack() as undo:
        if settings.channels_last:
            undo.enter_context(speed_ups.channels_last(model))
        if settings.compile:
            undo.enter_context(speed_ups.compiled(model))
        if settings.precision:
            undo.enter_context(restoring_caches(model))
        around = undo.enter_context(speed_ups.lower_precision(settings.precision, device))

        def changed(model: Any, inputs: Any) -> Any:
            with around():
                output = call(model, inputs)
            return speed_ups.as_usual(output)

        yield changed if settings.precision or settings.channels_last else call
