import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from evalkit.changes.change import Alters, Call, Change, DoesNotFit, Seen
from evalkit.changes.eval_mode import working_dtype


class GenerationCache(Change):
    """Let `generate` keep its keys and values, where training has turned that off."""

    name, alters, method = "generation_cache", Alters.ROUNDING, "generate"
    is_setting = can_be_tuned = is_usual = False
    kind_of_finding = "generation"

    @classmethod
    def for_a_call(cls, seen: Seen) -> Iterable[Change]:
        if working_dtype(seen.model, seen.device).itemsize < 4:
            raise DoesNotFit("In 16 bits, a cache would change some of the tokens.")
        return [cls(True)]

    def is_promising(self, seen: Seen) -> bool:
        return True

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        yield lambda model, inputs: call(model, (inputs[0], inputs[1] | {"use_cache": True}))

    def for_good(self, device: str) -> str:
        return "Pass use_cache=True to generate()."


def cache_is_off(model: Any, kwargs: dict[str, Any]) -> bool:
    """The first of the places that `generate` looks in decides."""
    configs = [kwargs.get("generation_config"), getattr(model, "generation_config", None)]
    values = [kwargs.get("use_cache"), *(getattr(it, "use_cache", None) for it in configs)]
    return next((it for it in values if it is not None), True) is False
