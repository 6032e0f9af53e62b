"""torch's own losses, and how to read a call of one."""

import functools
import sys
import traceback
from typing import Any

import torch
from torch.nn import functional

from evalkit.base import torch_private
from evalkit.metrics.labels.inputs import as_tensor

_NAMES = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
    ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss linear_cross_entropy
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
    triplet_margin_loss triplet_margin_with_distance_loss
"""
FUNCTIONS = tuple(getattr(functional, name) for name in _NAMES.split() if hasattr(functional, name))


def without_partial(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def unpatched(fn: Any) -> Any:
    """A `TorchFunctionMode` gets a loss by its global name, which a thread may have wrapped."""
    inner = getattr(fn, "__wrapped__", None)
    return inner if inner is not None and inner in FUNCTIONS else fn


def is_loss(fn: Any) -> bool:
    return torch_private.is_loss(type(fn)) or any(fn is it for it in FUNCTIONS)


def all_keywords(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords of the call that a `TorchFunctionMode` is handling.

    torch's `l1_loss` leaves its `weight` out of them, so that is read from the call's own frame.
    """
    kwargs = kwargs or {}
    if function is functional.l1_loss and "weight" not in kwargs:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        call = next((it for it in frames if it.f_code is function.__code__), None)
        if call is not None and (weight := call.f_locals.get("weight")) is not None:
            return {**kwargs, "weight": weight}
    return kwargs


def reduction_of(kwargs: dict[str, Any]) -> str:
    """Such as "mean", also where the call uses the older keywords."""
    if kwargs.get("reduce") is False:
        return "none"
    return "sum" if kwargs.get("size_average") is False else kwargs.get("reduction", "mean")


def class_labels(function: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
    """The target, if this is a loss on class labels, which has an `ignore_index`."""
    position = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}.get(function.__name__)
    if position is None or args[position].is_floating_point():
        return None
    return as_tensor(args[position], "The target").long()


def counted(labels: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
    """Where the labels are not ignored."""
    ignored = kwargs.get("ignore_index")
    return labels != (-100 if ignored is None else ignored)
