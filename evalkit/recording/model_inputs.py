"""What a model is given: its batch size, padding and precision, and inputs that it gets twice."""

import itertools
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from evalkit.base.torch_private import version_of
from evalkit.batches.walking import Path, leaves
from evalkit.timing.record import Padding

_MOST_BATCHES = 512  # whose lengths are kept


def named_tensors(value: Any) -> list[tuple[Path, torch.Tensor]]:
    """The tensors among the first few leaves of a nest of containers."""
    first = itertools.islice(leaves(value, width=12), 64)
    return [(path, leaf) for path, leaf in first if isinstance(leaf, torch.Tensor)]


def first_tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


class Inputs:
    """Of the calls from one site. Nothing here makes the host wait for a device until the end."""

    def __init__(self, module: Module) -> None:
        self.model = type(module).__name__
        weights = [
            it for it in itertools.islice(module.parameters(), 200) if it.is_floating_point()
        ]
        largest = max(weights, key=torch.Tensor.numel, default=None)
        self.device = largest.device.type if largest is not None else ""
        casts = bool(self.device) and torch.amp.is_autocast_available(self.device)
        dtype = largest.dtype if largest is not None else ""
        if casts and torch.is_autocast_enabled(self.device):
            dtype = torch.get_autocast_dtype(self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        kernels = [it for it in weights if it.ndim == 4 and it.shape[1] > 1 and it.shape[2] > 1]
        self.channels_first = bool(kernels) and all(it.is_contiguous() for it in kernels)
        self.looks = self.repeats = self.repeat_ns = 0
        self.repeated: Any = None  # the id and class of the largest module that ran again
        self._lengths: list[tuple[torch.Tensor, int]] = []
        self._stride = self._seen = 1

    def look(self, args: Any, kwargs: Any) -> int:
        """Note one call's arguments, and give their number of rows."""
        tensors = named_tensors((args, kwargs))
        if not tensors:
            return 0
        first = tensors[0][1]
        if first.ndim == 4 and not first.is_contiguous():
            self.channels_first = False
        self._seen += 1
        if self._seen % self._stride == 0 and (lengths := _lengths(tensors)) is not None:
            self._lengths.append(lengths)
            if len(self._lengths) >= _MOST_BATCHES:  # from here on, half as many
                self._lengths, self._stride = self._lengths[::2], self._stride * 2
        if args and isinstance(args[0], list | tuple) and first.ndim == 3:  # a detector's images
            return len(args[0])
        return first.size(0) if first.ndim else 0

    def padding(self) -> Padding | None:
        batches = [(lengths.cpu().numpy(), width) for lengths, width in self._lengths[:]]
        if len(batches) < 2:
            return None
        lengths, size = np.sort(np.concatenate([it for it, _ in batches]))[::-1], len(batches[0][0])
        if_sorted = sum(
            int(it[0]) * len(it) for it in np.split(lengths, range(size, len(lengths), size))
        )
        return Padding(
            int(lengths.sum()),
            sum(len(it) * width for it, width in batches),
            sum(len(it) * int(it.max()) for it, _ in batches),
            if_sorted,
        )


def _lengths(tensors: list[tuple[Path, torch.Tensor]]) -> tuple[torch.Tensor, int] | None:
    """Each sequence's length, and the length that they are padded to."""
    named = [(str(path[-1]).lower(), it) for path, it in tensors if it.layout == torch.strided]
    named = [(name, it.detach()) for name, it in named if not it.is_nested and it.numel()]
    for name, mask in named:
        if "mask" in name and mask.ndim == 2 and "decoder" not in name:
            count = mask.count_nonzero(1)
            return (mask.size(1) - count if "pad" in name else count), mask.size(1)
    if not named or named[0][1].ndim < 2:
        return None
    first, rows = named[0][1], named[0][1].size(0)
    for name, other in named[1:]:
        whole = not other.is_floating_point()
        if other.shape == first.shape[:2] and other.dtype == torch.bool:  # a mask without a name
            counts = other.sum(1)
            return torch.where(other[:, 0].all(), counts, other.size(1) - counts), other.size(1)
        if other.shape != (rows,) or not (whole and other.is_cpu):
            continue
        could_be_lengths = ("len" in name or name.isdigit()) and int(other.min()) > 0
        if could_be_lengths and (longest := int(other.max())) in first.shape[1:]:
            return other.clone(), longest
    if first.ndim == 2 and first.dtype in (torch.int64, torch.int32) and first.size(1) >= 8:
        pads = (first == first[:, -1].mode().values).flip(1).cumprod(1).sum(1)  # of token ids
        return (first.size(1) - pads).clamp(min=1), first.size(1)
    return None


@dataclass(slots=True)
class _Input:
    site: object
    tensor: "weakref.ref[torch.Tensor]"
    version: int
    digest: set[Any] | None


class LastInputs:
    """What each module was last given. It keeps neither modules nor tensors alive."""

    def __init__(self) -> None:
        self._last: dict[int, _Input] = {}

    def knows(self, module: Module) -> bool:
        return id(module) in self._last

    def is_repeat(self, module: Module, args: Any, kwargs: Any, site: object) -> bool:
        """Note a call from `site`, and say whether another site has just made the same one."""
        tensors = first_tensors((args, kwargs))
        # A decoder's cache changes from step to step, even where its token does not.
        remembers = any("Cache" in type(it).__name__ for it in (*args, *kwargs.values()))
        if remembers or not tensors or next(module.parameters(), None) is None:
            return False
        tensor, last, digest = tensors[0], self._last.get(id(module)), _digest(tensors)
        self._last[id(module)] = _Input(site, weakref.ref(tensor), version_of(tensor), digest)
        if last is None or last.site is site:
            return False
        if digest is not None and last.digest is not None:
            return digest <= last.digest or digest >= last.digest  # one may also have the labels
        return last.tensor() is tensor and last.version == version_of(tensor)


def _digest(tensors: list[torch.Tensor]) -> set[Any] | None:
    """A fingerprint of CPU tensors. Reading any other kind would make the host wait."""
    parts = set()
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return None
        try:
            flat = tensor.detach().as_subclass(torch.Tensor).reshape(-1)
            probe = flat[:: len(flat) // 4096 | 1].contiguous().view(torch.uint8).numpy()
        except (RuntimeError, TypeError):  # under vmap, or quantised
            return None
        parts.add((tensor.shape, zlib.crc32(probe.data)))
    return parts
