"""The same counts in torch operations of fixed shapes, so that the host never waits."""

import functools

import torch

from evalkit.metrics.faults import LabelFaults
from evalkit.metrics.kernels import argmax
from evalkit.metrics.kernels.counts_numpy import MOST_PAIRS

_MOST_BINS = 1 << 16


def count(
    predicted: torch.Tensor,
    truth: torch.Tensor,
    classes: int,
    faults: LabelFaults,
    ignore: int | None = None,
) -> torch.Tensor:
    """(cases, 3, classes) from labels shaped (cases, n). A bad label is noted in `faults`."""
    if truth.numel() > argmax.PIECE and truth.shape[1] > 1:
        width = min(truth.shape[1] - 1, max(1, argmax.PIECE // len(truth)))
        pieces = zip(predicted.split(width, 1), truth.split(width, 1), strict=True)
        return functools.reduce(torch.add, (count(*it, classes, faults, ignore) for it in pieces))
    predicted, truth = predicted.long(), truth.long()
    if ignore is None:
        faults.note(predicted, truth)
        predicted, truth = predicted.clamp(0, classes), truth.clamp(0, classes)
    else:  # what is ignored goes to a spare class, which is dropped
        ignored = truth == ignore
        blank = ignored | (predicted == ignore)
        faults.note(predicted.masked_fill(blank, 0), truth.masked_fill(ignored, 0))
        predicted = predicted.clamp(0, classes).masked_fill_(blank, classes)
        truth = truth.clamp(0, classes).masked_fill_(ignored, classes)
    size = classes + 1
    if size * size <= MOST_PAIRS:
        pairs = _histogram(predicted.add_(truth, alpha=size), size * size).view(-1, size, size)
        counts = torch.stack([pairs.diagonal(dim1=1, dim2=2), pairs.sum(1), pairs.sum(2)], 1)
    else:
        rows = torch.stack([torch.where(predicted == truth, truth, classes), predicted, truth], 1)
        counts = _histogram(rows.flatten(0, 1), size).view(-1, 3, size)
    return counts[..., :classes]


def _histogram(codes: torch.Tensor, bins: int) -> torch.Tensor:
    """A histogram of each row. Long rows use several copies, so that atomic adds seldom collide."""
    cases, length = codes.shape
    copies = max(1, min(_MOST_BINS // bins, length // 1024))
    if copies > 1:
        codes = codes + torch.arange(length, device=codes.device).remainder_(copies).mul_(bins)
    counts = codes.new_zeros(cases, copies * bins)
    counts.scatter_add_(1, codes, codes.new_ones(()).expand_as(codes))
    return counts.view(cases, copies, bins).sum(1)
