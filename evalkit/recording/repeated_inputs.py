"""Notices a model that is given the same input twice, from two places."""

import itertools
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.torch_private import version_of
from evalkit.batches.walking import leaves


@dataclass(slots=True)
class _Input:
    site: object
    tensor: "weakref.ref[torch.Tensor]"
    version: int
    digest: object


class LastInputs:
    """What each module was last given. It keeps neither modules nor tensors alive."""

    def __init__(self) -> None:
        self._last: weakref.WeakKeyDictionary[Module, _Input] = weakref.WeakKeyDictionary()

    def is_repeat(self, module: Module, arguments: Any, site: object) -> bool:
        """Note a call from `site`, and say whether another site has just made the same one."""
        tensors = first_tensors(arguments)
        if not tensors or type(module).__hash__ is not object.__hash__:
            return False
        tensor, last = tensors[0], self._last.get(module)
        version = version_of(tensor)
        elsewhere = last is not None and last.site is not site
        digest = _digest(tensors) if elsewhere else None
        self._last[module] = _Input(site, weakref.ref(tensor), version, digest)
        if last is None or not elsewhere or next(module.parameters(), None) is None:
            return False
        if digest is not None and last.digest is not None:
            return digest == last.digest
        return last.tensor() is tensor and last.version == version


def first_tensors(value: Any) -> list[torch.Tensor]:
    """The tensors among the first few leaves of a nest of containers."""
    first = itertools.islice(leaves(value, width=8), 64)
    return [leaf for _, leaf in first if isinstance(leaf, torch.Tensor)]


def _digest(tensors: list[torch.Tensor]) -> object:
    """A fingerprint of CPU tensors. Reading any other kind would make the host wait."""
    parts = []
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return None
        try:
            flat = tensor.detach().as_subclass(torch.Tensor).reshape(-1)
            probe = flat[:: len(flat) // 4096 | 1].contiguous().view(torch.uint8).numpy()
        except (RuntimeError, TypeError):  # under vmap, or quantised
            return None
        parts.append((tensor.shape, zlib.crc32(probe.data)))
    return parts
