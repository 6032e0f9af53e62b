"""A language model's perplexity, for each token of the whole data."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.metrics import cases
from evalkit.metrics.contract import check_mergeable
from evalkit.metrics.labels.inputs import as_tensor
from evalkit.metrics.sums import Sum

_PIECE_ON_HOST, _PIECE_ON_DEVICE = 1 << 19, 1 << 24  # logits that are widened at a time
_SHAPES = (
    "Perplexity needs logits of (samples, positions, vocabulary) and a label for each position"
)


class Perplexity:
    """`exp` of the mean loss of every token that is not `ignore_index`.

    With `shift`, the logits at each position predict the next one's label, as in a causal model
    whose labels are its inputs. Pass `shift=False` if they predict the same position's: in a masked
    or an encoder-decoder model, or if the dataset has already moved the labels.

    It takes logits shaped `(samples, positions, vocabulary)`, or Hugging Face's output, and a label
    for each position. It reads them a few positions at a time, in at least float32.
    """

    higher_is_better = False
    _needs_no_copy = True

    def __init__(self, ignore_index: int | None = -100, shift: bool = True) -> None:
        if ignore_index is not None:
            ignore_index = whole_number("ignore_index", ignore_index, -(2**62))
        if not isinstance(shift, bool):
            raise InputError(f"shift must be True or False, not {shift!r}.")
        self.ignore_index, self.shift = ignore_index, shift
        self.reset()

    def reset(self) -> None:
        self._loss, self._counts = Sum(), Sum()

    def shrink(self, output: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """For each sample: the sum of its tokens' losses; its tokens, and its unknown labels."""
        logits = as_tensor(_field(output, "logits"), "The output")
        labels = as_tensor(_field(target, "labels"), "The target").to(logits.device)
        if logits.ndim == 1 and labels.shape == (len(logits), 2):  # it has been shrunk
            return logits, labels
        logits, labels = self._by_position(logits, labels)
        counts = labels != self.ignore_index if self.ignore_index is not None else labels == labels
        known = labels.clamp(0, logits.shape[2] - 1)
        own = Sum.widen(logits.gather(2, known[..., None])[..., 0])
        losses = torch.where(counts, _log_sums(logits) - own, 0)
        return losses.sum(1), torch.stack([counts, counts & (known != labels)], 2).sum(1)

    def _by_position(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[Any, Any]:
        if labels.is_floating_point() or not logits.is_floating_point():
            raise InputError(f"{_SHAPES}, as a whole number. Got {logits.dtype}, {labels.dtype}.")
        if not self.shift and logits.ndim == 2 and logits.shape[0] == labels.numel():
            logits, labels = logits[:, None], labels.reshape(-1, 1)
        if logits.ndim != 3 or logits.shape[:2] != labels.shape:
            raise InputError(
                f"{_SHAPES}. Got {tuple(logits.shape)} and {tuple(labels.shape)}. For logits of "
                "(samples, vocabulary, positions), pass logits.mT. Flat tokens need shift=False."
            )
        return (logits[:, :-1], labels[:, 1:].long()) if self.shift else (logits, labels.long())

    def update(self, output: Any, target: Any) -> None:
        losses, counts = self.shrink(output, target)
        self._loss.add(losses.sum())
        self._counts.add(counts.sum(0))
        if cases.are_wanted():
            cases.give(self, {"": (losses / counts[:, 0]).exp()}, counts[:, 0].clone())

    def merge(self, other: "Perplexity") -> None:
        check_mergeable(self, other, "ignore_index", "shift")
        self._loss.merge(other._loss)
        self._counts.merge(other._counts)

    def compute(self) -> float:
        tokens, unknown = self._counts.read() + [0, 0]  # noqa: RUF005  (it is an array)
        if unknown:
            raise InputError(
                f"{unknown:,} labels are outside the logits' vocabulary. If they are padding, pass "
                "their value as ignore_index=."
            )
        loss = float(self._loss.read()) / tokens if tokens else math.nan
        return math.inf if loss > 709 else math.exp(loss)


def _field(value: Any, name: str) -> Any:
    """Hugging Face's outputs and batches will do as they are. In a tuple, a loss may come first."""
    if isinstance(value, tuple) and name == "logits":
        return next((it for it in value if getattr(it, "ndim", 0) > 1), value)
    return value.get(name, value) if isinstance(value, Mapping) else value


def _log_sums(logits: torch.Tensor) -> torch.Tensor:
    """`logsumexp` over the vocabulary, a few positions at a time, so that nothing large is made."""
    _, positions, vocabulary = logits.shape
    rows = max(1, (_PIECE_ON_HOST if logits.is_cpu else _PIECE_ON_DEVICE) // max(1, vocabulary))
    dtype, sums = torch.promote_types(logits.dtype, torch.float32), []
    for samples in logits.split(max(1, rows // max(1, positions))):
        sums.append(torch.cat([it.to(dtype).logsumexp(2) for it in samples.split(rows, 1)], 1))
    return Sum.widen(torch.cat(sums))
