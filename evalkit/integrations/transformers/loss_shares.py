"""Each sample's share of a batch's loss, from which the loss of any other batch can be had."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from evalkit.base.patches import instead

_IGNORED = -100


class Shares(NamedTuple):
    """For any of the samples, the loss is the sum of their `totals` over that of their `counts`."""

    totals: torch.Tensor
    counts: torch.Tensor
    are_own: bool = True  # False if each sample has only been given the batch's mean

    @property
    def loss(self) -> float:
        return float(self.totals.sum() / self.counts.sum())


@contextlib.contextmanager
def cross_entropies() -> Iterator[list[Shares]]:
    """The terms of each one that this thread reduces, with the weight of each term."""
    calls, thread = list[Shares](), threading.get_ident()

    def observed(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        reduction = options.get("reduction", "mean")
        is_usual = len(args) == 2 and not args[1].is_floating_point() and reduction != "none"
        if not is_usual or threading.get_ident() != thread:
            return original(*args, **options)
        terms, labels = original(*args, **options | {"reduction": "none"}), args[1]
        weights = (labels != options.get("ignore_index", _IGNORED)).float()
        if (by_class := options.get("weight")) is not None:
            weights *= by_class[labels * weights.long()]
        calls.append(Shares(terms.detach().float(), weights))
        total = terms.float().sum()
        return (total if reduction == "sum" else total / weights.sum()).to(terms.dtype)

    with instead(functional, "cross_entropy", observed):
        yield calls


def shares_of(loss: torch.Tensor, calls: list[Shares], labels: Any, size: int) -> Shares | None:
    """None if the loss is neither one of those cross-entropies, nor a mean over the samples."""
    tolerance, value = max(1e-5, 2 * torch.finfo(loss.dtype).eps), float(loss)
    for call in (it for it in reversed(calls) if it.totals.numel() % size == 0):
        totals, own = (it.reshape(size, -1).sum(1).cpu() for it in call[:2])
        # Trainer may divide by the number of labels, which counts the first of each text too.
        theirs = [
            it.ne(_IGNORED).reshape(size, -1).sum(1).cpu() for it in labels if _is_by(it, size)
        ]
        for shares in (Shares(totals, counts.float()) for counts in (own, *theirs)):
            both_nan = math.isnan(value) and math.isnan(shares.loss)
            if both_nan or math.isclose(shares.loss, value, rel_tol=tolerance):
                return shares
    one_term_each = all(it.counts.numel() == size and it.counts.eq(1).all() for it in calls)
    no_tokens = all(_is_by(it, size) and (it.ndim == 1 or it.is_floating_point()) for it in labels)
    if one_term_each and no_tokens:
        return Shares(torch.full([size], value), torch.ones(size), are_own=False)
    return None


def _is_by(labels: Any, size: int) -> bool:
    return isinstance(labels, torch.Tensor) and labels.shape[:1] == (size,)
