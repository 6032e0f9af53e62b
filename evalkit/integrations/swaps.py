"""Notices that a framework's hook has swapped a model's weights, or switched it to others."""

from typing import Any

import torch

_VALUES = 16  # of each parameter. Other weights differ nearly everywhere.


@torch.no_grad()
def glance_at(model: torch.nn.Module) -> Any:
    """Its parts, its flags, and a few values of each parameter."""
    parts = [(name, id(part)) for name, part in model.named_modules()]
    flags = {k: it for k, it in vars(model).items() if isinstance(it, bool) and k != "training"}
    dense = (it for it in model.parameters() if not torch.nn.parameter.is_lazy(it))
    values = [it.reshape(-1)[:_VALUES].float().nan_to_num().tolist() for it in dense]
    return parts, flags, values
