"""Tells calls that decode token by token, from how one call's arguments follow the last one's."""

from time import perf_counter_ns
from typing import NamedTuple

import torch
from torch import nn

from evalkit.batches.layout import Arguments
from evalkit.batches.padding import is_a_cache
from evalkit.batches.walking import Path
from evalkit.timing.record import Decoding

_FEWEST_STEPS, _MOST_STEPS = 3, 16
_FEWEST_LOOK_UPS = 6  # of one token each, in one call, as other models have a few
_NO_TOKENS = ("mask", "position", "type", "len", "label")


class _Step(NamedTuple):
    ids: list[torch.Tensor]  # of two dimensions
    size: int  # of all arguments
    cache: int  # the id of one, or 0


class Steps:
    """The calls of one module from one place."""

    def __init__(self) -> None:
        self._last: _Step | None = None
        self._extends: list[torch.Tensor] = []  # whether a call had the last one's tokens, and one
        self.with_state = self._looks = self._tokens = self._restarts = self._rows = 0
        self._at = 0  # which argument has the tokens

    def note(
        self, arguments: Arguments, tensors: list[tuple[Path, torch.Tensor]], is_new: bool | None
    ) -> None:
        """`is_new` is whether a batch was fetched since the last call, if a loader is in use."""
        if ids := [it for path, it in tensors if _may_be_tokens(path, it)]:
            caches = (id(it) for it in (*arguments[0], *arguments[1].values()) if is_a_cache(it))
            size, last = sum(it.numel() for _, it in tensors), self._last
            goes_on = is_new is False or (last is not None and size > last.size)
            self.add(ids[:2], is_new, len(tensors) > len(ids) and goes_on, size, next(caches, 0))

    def add(
        self, ids: list[torch.Tensor], is_new: bool | None, has_state: bool, size: int, cache: int
    ) -> None:
        step = _Step([it.reshape(len(it), -1).clone() for it in ids], size, cache)
        last, self._last = self._last, step
        if last is not None and len(last.ids) == len(step.ids):
            if is_new or size < last.size or cache != last.cache:
                self._restarts += 1
            else:
                self._compare(last, step, has_state or bool(cache))
        rows, tokens = step.ids[min(self._at, len(ids) - 1)].shape
        self._looks, self._tokens = self._looks + 1, self._tokens + tokens
        self._rows = max(self._rows, rows)

    def _compare(self, last: _Step, step: _Step, has_state: bool) -> None:
        for at, (before, now) in enumerate(zip(last.ids, step.ids, strict=True)):
            if now.size(1) == before.size(1) + 1 and len(self._extends) < _MOST_STEPS:
                self._extends.append((now[:, None, :-1] == before[:8]).all(2).any())
                self._at = at
            elif now.size(1) == 1 and has_state:
                self.with_state, self._at = self.with_state + 1, at

    def decoding(self, fewest: int = _FEWEST_STEPS) -> Decoding | None:
        has_no_cache = sum(map(bool, self._extends[:])) >= _FEWEST_STEPS
        if not has_no_cache and self.with_state < fewest:
            return None
        tokens = self._tokens / self._looks if has_no_cache else 1.0
        return Decoding(tokens, self._restarts > 0, self._rows)


class InnerSteps:
    """A decoding loop inside one call shows in the calls of its table of tokens."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[Steps, int, int]] = {}  # with the first and the last time

    def note(self, table: nn.Embedding, ids: torch.Tensor) -> None:
        if _may_be_tokens((), ids):
            steps, first, _ = self._tables.get(id(table)) or (Steps(), perf_counter_ns(), 0)
            steps.add([ids], None, True, ids.numel(), 0)
            self._tables[id(table)] = steps, first, perf_counter_ns()

    def decoding(self, nanoseconds: int) -> Decoding | None:
        """Of a call that took so long."""
        for steps, first, last in list(self._tables.values()):
            if it := steps.decoding(_FEWEST_LOOK_UPS):
                return Decoding(
                    it.tokens, True, it.rows, min(1, (last - first) / (nanoseconds or 1))
                )
        return None


class Head:
    """The layer of a model that scores its whole vocabulary."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.named_modules())
        words = {it.num_embeddings for _, it in parts if isinstance(it, nn.Embedding)}
        layers = ((name, it) for name, it in parts if isinstance(it, nn.Linear))
        self._by_size = {it.out_features: name for name, it in layers if it.out_features in words}
        self._name, self._at_all_positions = "", 0

    def note(self, outputs: list[torch.Tensor]) -> None:
        for logits in outputs if self._by_size else ():
            if logits.ndim == 3 and not logits.is_nested and logits.size(2) in self._by_size:
                self._name = self._by_size[logits.size(2)]
                self._at_all_positions += 1 if logits.size(1) > 1 else -1

    @property
    def name(self) -> str:
        """If it mostly gets every position."""
        return self._name if self._at_all_positions > 0 else ""


def _may_be_tokens(path: Path, tensor: torch.Tensor) -> bool:
    is_whole = tensor.dtype in (torch.int64, torch.int32) and tensor.layout == torch.strided
    if not is_whole or tensor.is_nested or any(it in str(path[-1:]) for it in _NO_TOKENS):
        return False
    return 0 < tensor.ndim < 3 and 0 < tensor.numel() < 1e5
