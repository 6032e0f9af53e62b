"""All of a model that training may change, as it is read here and written to its copy."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.torch_private import version_of
from evalkit.batches.packing import is_plain

_SMALL = 4096  # elements of a tensor that is a plain attribute
_WORDS = 512  # that are summed to one number of a checksum
_EXTRA = "extra state"  # no attribute has this name


def _all_tensors(model: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied one comes once."""
    yield from model.named_parameters()
    yield from model.named_buffers()


def _is_dense(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_plain(tensor.data)


def tensors_of(model: Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that go through shared memory."""
    return {name: tensor for name, tensor in _all_tensors(model) if _is_dense(tensor)}


def structure_of(model: Module) -> list[Any]:
    """If this changes, the copy has to be made again. A sparse tensor only travels with it."""
    tensors = [
        (name, it.shape, it.dtype) if _is_dense(it) else (name, id(it), version_of(it))
        for name, it in _all_tensors(model)
    ]
    return [*tensors, *((name, type(module)) for name, module in model.named_modules())]


def attributes_of(model: Module) -> dict[str, dict[str, Any]]:
    """By module: flags and numbers, such as its mode or a temperature that is annealed."""

    def is_simple(value: Any) -> bool:
        if type(value) is torch.Tensor:
            return value.is_cpu and is_plain(value) and value.numel() <= _SMALL
        return type(value) in (bool, int, float, str, type(None))

    found = {}
    for name, module in model.named_modules():
        found[name] = {key: value for key, value in vars(module).items() if is_simple(value)}
        if type(module).get_extra_state is not Module.get_extra_state:
            found[name][_EXTRA] = module.get_extra_state()
    return found


@torch.no_grad()
def write_to(model: Module, tensors: dict[str, Any], attributes: dict[str, dict[str, Any]]) -> None:
    for name, module in model.named_modules():
        if _EXTRA in (own := attributes[name]):
            module.set_extra_state(own.pop(_EXTRA))
        vars(module).update(own)
    for name, tensor in tensors_of(model).items():
        tensor.copy_(tensors[name])


def checksums(tensors: list[torch.Tensor]) -> list[bytes]:
    """From every byte of each, since a write through `.data` leaves no other trace."""
    sums = [_sums(tensor.detach()) for tensor in tensors]
    return [it.cpu().numpy().tobytes() for it in sums]


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.reshape(-1).contiguous().view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _WORDS)
    blocks = data[:whole].view(torch.int64).view(-1, _WORDS).sum(1)
    return torch.cat([blocks.view(torch.uint8), data[whole:]])
