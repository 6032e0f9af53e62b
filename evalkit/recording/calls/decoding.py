"""Tells calls that decode token by token, from how one call's arguments follow the last one's."""

from typing import NamedTuple

import torch
from torch import nn

from evalkit.batches.layout import Arguments
from evalkit.batches.padding import is_a_cache
from evalkit.batches.walking import Path
from evalkit.timing.record import Decoding

_FEWEST_STEPS, _MOST_STEPS = 3, 16
_NO_TOKENS = ("mask", "position", "type", "len", "label")


class _Step(NamedTuple):
    ids: list[torch.Tensor]  # of two dimensions
    size: int  # of all arguments
    cache: int  # the id of one, or 0


class Steps:
    """Of the calls from one site."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.named_modules())
        words = {it.num_embeddings for _, it in parts if isinstance(it, nn.Embedding)}
        layers = ((name, it) for name, it in parts if isinstance(it, nn.Linear))
        self._heads = {it.out_features: name for name, it in layers if it.out_features in words}
        self._last: _Step | None = None
        self._extends: list[torch.Tensor] = []  # whether a call had the last one's tokens, and one
        self._with_state = self._looks = self._tokens = self._restarts = self._at_all_positions = 0
        self._head, self._at = "", 0  # which argument has the tokens

    def note(
        self, arguments: Arguments, tensors: list[tuple[Path, torch.Tensor]], is_new: bool | None
    ) -> None:
        """`is_new` is whether a batch was fetched since the last call, if a loader is in use."""
        ids = [it for path, it in tensors if _may_be_tokens(path, it)]
        if not ids:
            return
        caches = (id(it) for it in (*arguments[0], *arguments[1].values()) if is_a_cache(it))
        step = _Step(
            [it.reshape(len(it), -1).clone() for it in ids[:2]],
            sum(it.numel() for _, it in tensors),
            next(caches, 0),
        )
        last, self._last = self._last, step
        if last is not None and len(last.ids) == len(step.ids):
            has_state = len(tensors) > len(ids) and (is_new is False or step.size > last.size)
            if is_new or step.size < last.size or step.cache != last.cache:
                self._restarts += 1
            else:
                self._compare(last, step, has_state or bool(step.cache))
        self._looks += 1
        self._tokens += step.ids[min(self._at, len(step.ids) - 1)].size(1)

    def _compare(self, last: _Step, step: _Step, has_state: bool) -> None:
        for at, (before, now) in enumerate(zip(last.ids, step.ids, strict=True)):
            if now.size(1) == before.size(1) + 1 and len(self._extends) < _MOST_STEPS:
                self._extends.append((now[:, None, :-1] == before[:8]).all(2).any())
                self._at = at
            elif now.size(1) == 1 and has_state:
                self._with_state, self._at = self._with_state + 1, at

    def note_output(self, tensors: list[torch.Tensor]) -> None:
        for logits in tensors if self._heads and self._last else ():
            if logits.ndim == 3 and logits.size(2) in self._heads and min(logits.shape[:2]) > 0:
                self._head = self._heads[logits.size(2)]
                self._at_all_positions += 1 if logits.size(1) > 1 else -1

    @property
    def head(self) -> str:
        """The layer that scores the whole vocabulary, if it mostly does so at every position."""
        return self._head if self._at_all_positions > 0 else ""

    def decoding(self) -> Decoding | None:
        if sum(map(bool, self._extends[:])) >= _FEWEST_STEPS:
            return Decoding(self._tokens / self._looks, self._restarts > 0)
        return Decoding(1.0, self._restarts > 0) if self._with_state >= _FEWEST_STEPS else None


def _may_be_tokens(path: Path, tensor: torch.Tensor) -> bool:
    is_whole = tensor.dtype in (torch.int64, torch.int32) and tensor.layout == torch.strided
    is_small = (
        is_whole and not tensor.is_nested and 0 < tensor.ndim < 3 and 0 < tensor.numel() < 1e5
    )
    return is_small and not any(it in str(path[-1:]) for it in _NO_TOKENS)
