"""What a model is given: its batch size, its padding and its precision."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from evalkit.base.libraries import is_installed
from evalkit.base.torch_private import has_own_parameters, is_transforming
from evalkit.batches.layout import Arguments, fields_of, is_packed, is_time_first, rows_first
from evalkit.batches.padding import Padded, named_tensors, padded_lengths
from evalkit.batches.walking import Path
from evalkit.recording.calls.decoding import Head, InnerSteps, Steps
from evalkit.recording.loop_log import LoaderPass
from evalkit.recording.options.values import code_of
from evalkit.timing.record import Decoding, Padding

_MOST_BATCHES = 512  # whose lengths are kept
_MOST_NODES = 20_000


class Inputs:
    """Of the calls from one site. Nothing here makes the host wait for a device until the end."""

    def __init__(self, module: Module, arguments: Arguments, loader: LoaderPass | None) -> None:
        self.model, size = type(module).__name__, loader.batch_size if loader else None
        self.lacks_targets = loader is not None and _is_all_for_the_model(loader.fields, arguments)
        self.carries_state = self.is_ragged = self.first_is_largest = False
        self._first_shape: torch.Size | None = None
        self._outputs: list[weakref.ref[Any]] = []  # the storages of the last call's
        weights = [
            it
            for it in itertools.islice(module.parameters(), 200)
            if it.is_floating_point() and not torch.nn.parameter.is_lazy(it)
        ]
        largest = max(weights, key=torch.Tensor.numel, default=None)
        self.device = largest.device.type if largest is not None else ""
        self.learns = any(it.requires_grad for it in weights)
        self.device_index = largest.device.index if largest is not None else None
        owners = (it for it in module.modules() if has_own_parameters(it))
        self.layers = tuple(sorted({type(it).__name__ for it in owners}))
        self._can_cast = bool(self.device) and torch.amp.is_autocast_available(self.device)
        dtype = largest.dtype if largest is not None else ""
        if casts := self._can_cast and torch.is_autocast_enabled(self.device):
            dtype = torch.get_autocast_dtype(self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        self.autocast_is_off = not casts and _is_in_an_autocast_block()
        kernels = [it for it in weights if it.ndim == 4 and it.shape[1] > 1 and it.shape[2] > 1]
        self.channels_first = bool(kernels) and all(it.is_contiguous() for it in kernels)
        self.time_first = not is_transforming() and is_time_first(arguments, size)
        self.is_packed = self._comes_packed = is_packed(arguments)
        self.takes_gradients = False
        self.steps, self.inner_steps, self.head = Steps(), InnerSteps(), Head(module)
        self.first_ns = 0  # of the first call
        self.is_installed = is_installed(
            getattr(sys.modules.get(type(module).__module__), "__file__", None) or ""
        )
        self.most_rows = self.looks = self.repeats = self.repeat_ns = 0
        self.repeated: Any = None  # the id and class of the largest module that ran again
        self._padded: list[Padded] = []
        self._has_positions = False
        forward = code_of(type(module), "forward")
        names = forward.co_varnames[1 : forward.co_argcount] if forward else ()
        self._masks: dict[Path, Path]
        self._masks = {(0, at): (1, it) for at, it in enumerate(names) if "mask" in it.lower()}
        self._stride = self._seen = 1

    def look(self, arguments: Arguments, is_a_new_batch: bool | None) -> int:
        """Note one call's arguments, as `rows_first` gives them, and give their number of rows."""
        tensors, args = named_tensors(arguments), arguments[0]
        if not tensors:
            return 0
        first = tensors[0][1]
        if first.ndim == 4 and not first.is_contiguous():
            self.channels_first = False
        if is_transforming():
            return first.size(0) if first.ndim else 0
        self._compare(first, tensors)
        self.steps.note(arguments, tensors, is_a_new_batch)
        self._seen += 1
        if self._masks:  # as if they were passed by keyword
            tensors = [(self._masks.get(path, path), it) for path, it in tensors]
        if self._seen % self._stride == 0 and (padded := padded_lengths(tensors)) is not None:
            self._padded.append(padded)
            self._has_positions = any("position" in str(path[-1:]) for path, _ in tensors)
            if len(self._padded) >= _MOST_BATCHES:  # from here on, half as many
                self._padded, self._stride = self._padded[::2], self._stride * 2
        if args and isinstance(args[0], list | tuple) and first.ndim == 3:  # a detector's images
            return len(args[0])
        return first.size(0) if first.ndim else 0

    def _compare(self, first: torch.Tensor, tensors: list[tuple[Path, torch.Tensor]]) -> None:
        """With the first call, and with the last one's output."""
        outputs, self._outputs = [id(it()) for it in self._outputs], []
        self.carries_state |= any(id(it) in outputs for it in _storages(it for _, it in tensors))
        if first.is_nested:
            return
        if self._first_shape is None:
            self._first_shape, self.first_is_largest = first.shape, True
        else:
            self.is_ragged |= first.shape[1:] != self._first_shape[1:]
            self.first_is_largest &= first.numel() < self._first_shape.numel()

    def look_at_output(self, tensors: list[torch.Tensor]) -> None:
        if not is_transforming():
            self.head.note(tensors)
            self._outputs = list(map(weakref.ref, _storages(tensors)))

    def look_inside(self, module: Module, args: Any, is_first: bool) -> None:
        """At the call of one of its parts. A wrapper may have turned autocast on by then."""
        self.is_packed |= bool(args) and isinstance(args[0], PackedSequence)
        if is_first and self._can_cast and torch.is_autocast_enabled(self.device):
            self.dtype = str(torch.get_autocast_dtype(self.device)).removeprefix("torch.")
        if is_first and isinstance(module, nn.Embedding) and args and torch.is_tensor(args[0]):
            self.inner_steps.note(module, args[0])

    def decoding(self, caller_is_installed: bool) -> Decoding | None:
        if found := self.steps.decoding():
            return replace(found, is_installed=caller_is_installed)
        found = self.inner_steps.decoding(self.first_ns)
        return found and replace(found, is_installed=self.is_installed)

    def turned(self, arguments: Arguments) -> Arguments:
        is_usual = not (self.time_first or self._comes_packed)
        return arguments if is_usual else rows_first(arguments, self.time_first)

    def padding(self) -> Padding | None:
        padded = self._padded[:]
        if len(padded) < 2:
            return None
        batches, widths = [it.lengths.cpu().numpy() for it in padded], {it.width for it in padded}
        lengths, size = np.sort(np.concatenate(batches))[::-1], len(batches[0])
        if_sorted = np.split(lengths, range(size, len(lengths), size))
        moves = not self._has_positions and any(it.on_the_left for it in padded)
        return Padding(
            int(lengths.sum()),
            sum(len(it.lengths) * it.width for it in padded),
            sum(len(it) * int(it.max()) for it in batches),
            sum(len(it) * int(it[0]) for it in if_sorted),
            width=widths.pop() if len(widths) == 1 else 0,
            shows="no mask" if not padded[0].is_declared else "no positions" if moves else "",
            is_packed=self.is_packed,
        )


def _storages(tensors: Iterable[torch.Tensor]) -> list[Any]:
    plain = (it for it in tensors if type(it) is torch.Tensor and it.layout == torch.strided)
    return [it.untyped_storage() for it in plain if not it.is_nested]


def _is_all_for_the_model(fields: Counter[Any], arguments: Arguments) -> bool:
    """Whether a batch has nothing else, so that the program must keep its targets elsewhere."""
    has_labels = any("label" in it or "target" in it for it in arguments[1])
    return bool(fields) and fields <= fields_of(arguments) and not has_labels


def _is_in_an_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def reaches_an_input(graphs: list[Any]) -> bool:
    """Whether gradients flow to a tensor that is no weight, as they do to take a derivative."""
    todo, seen = graphs[:], set(graphs)
    while todo and len(seen) < _MOST_NODES:
        node = todo.pop()
        if not isinstance(getattr(node, "variable", None), torch.nn.Parameter | None):
            return True
        new = {it for it, _ in node.next_functions if it is not None} - seen
        seen |= new
        todo += new
    return False
