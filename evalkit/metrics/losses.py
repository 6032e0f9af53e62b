"""torch's own losses."""

import functools
from typing import Any

import torch
from torch.nn import functional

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


def is_loss(fn: Any) -> bool:
    return isinstance(fn, torch.nn.modules.loss._Loss) or any(fn is it for it in FUNCTIONS)
