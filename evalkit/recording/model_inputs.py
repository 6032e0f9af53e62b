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
from evalkit.batches.padding import first_tensors, named_tensors, padded_lengths
from evalkit.timing.record import Padding

_MOST_BATCHES = 512  # whose lengths are kept


class Inputs:
    """Of the calls from one site. Nothing here makes the host wait for a device until the end."""

    def __init__(self, module: Module) -> None:
        self.model = type(module).__name__
        weights = [
            it
            for it in itertools.islice(module.parameters(), 200)
            if it.is_floating_point() and not torch.nn.parameter.is_lazy(it)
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
        self.is_packed = False  # then its recurrent layers never see the padding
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
        if self._seen % self._stride == 0 and (lengths := padded_lengths(tensors)) is not None:
            self._lengths.append(lengths)
            if len(self._lengths) >= _MOST_BATCHES:  # from here on, half as many
                self._lengths, self._stride = self._lengths[::2], self._stride * 2
        if args and isinstance(args[0], list | tuple) and first.ndim == 3:  # a detector's images
            return len(args[0])
        return first.size(0) if first.ndim else 0

    def padding(self) -> Padding | None:
        batches = [(lengths.cpu().numpy(), width) for lengths, width in self._lengths[:]]
        if len(batches) < 2 or self.is_packed:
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
