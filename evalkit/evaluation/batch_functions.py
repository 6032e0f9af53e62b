"""The three things that `evaluate` asks of a batch, and their defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.base.errors import InputError


@dataclass(frozen=True)
class Steps:
    predict: Callable[[Any, Any], Any] | None
    truth: Callable[[Any], Any] | None
    count: Callable[[Any], int] | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not callable(value):
                raise InputError(f"{name} must be a function or None, not {value!r}.")

    def check(self, batch: Any) -> None:
        needed = 2 if self.truth is None else 1 if self.predict is None else 0
        if not needed or (isinstance(batch, tuple | list) and len(batch) >= needed):
            return
        what, call, target = f"a {type(batch).__name__}", "model(...)", "..."
        if isinstance(batch, Mapping):
            what, (call, target) = (
                f"a mapping with the keys {list(batch)}",
                _suggestions(list(batch)),
            )
        lines = f"\n    predict=lambda model, batch: {call}," if self.predict is None else ""
        if self.truth is None:
            lines += f"\n    truth=lambda batch: {target},"
        raise InputError(
            f"The defaults need batches of (inputs, target), and this one is {what}. Say which "
            f"part is which, for example:{lines}"
        )

    def inputs(self, batch: Any) -> Any:
        """The part of the batch that has to be where the model is."""
        if type(batch) not in (tuple, list) or len(batch) < 2:
            self.check(batch)
        return batch[0] if self.predict is None else batch

    def output(self, model: Any, inputs: Any) -> Any:
        return model(inputs) if self.predict is None else self.predict(model, inputs)

    def target(self, batch: Any) -> Any:
        if self.truth is not None:
            return self.truth(batch)
        if len(batch) > 2:  # in (inputs, mask, labels), the mask would get a plausible score
            raise InputError(
                f"The batches have {len(batch)} parts, and any but the first may be the target. "
                "Say which it is, as in truth=lambda batch: batch[-1]. If the model needs more "
                "than the first, also pass predict=lambda model, batch: model(*batch[:-1])."
            )
        return batch[1]


def _suggestions(keys: list[Any]) -> tuple[str, str]:
    """No key is left out of the call: dropping a mask would run, and change the score."""
    labels = [k for k in keys if any(word in str(k).lower() for word in ("label", "target", "seg"))]
    labels = labels or keys[-1:] or ["target"]
    inputs = ", ".join(f"batch[{key!r}]" for key in keys if key not in labels)
    from_hugging_face = {"input_ids", "pixel_values", "input_values"} & set(keys)
    call = "model(**batch).logits" if from_hugging_face else f"model({inputs or '...'})"
    return call, f"batch[{labels[-1]!r}]"
