"""Copies of a model's weights, in shared memory that is reused."""

import copy
import warnings
import weakref
from collections import deque
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.errors import EvalkitWarning
from evalkit.base.interrupts import Lock
from evalkit.base.torch_private import version_of
from evalkit.batches.arena import Arena
from evalkit.batches.packing import Packed, copy_array, pack
from evalkit.batches.transfer import off_host, snapshot_to_host
from evalkit.experiments.validator.model_state import checksums

# Besides those that are pending: one that has finished, one that a loop's variable still holds,
# and room for the gaps between them.
_SPARE_COPIES = 3


class Block:
    """Some tensors. They are in the arena, or else in this process's own memory."""

    def __init__(self, store: "Store", tensors: dict[str, torch.Tensor]) -> None:
        self.names, self._store = list(tensors), store
        self.lease: weakref.finalize[Any, Any] | None = None  # frees its part of the arena
        self.packed = Packed(b"", [tensor.data for tensor in tensors.values()])
        self._arrival = None
        if off_host(self.packed):
            self.packed, self._arrival = snapshot_to_host(self.packed)
        elif not store.share(self):
            self.packed = self.packed.map(copy_array)

    def wait_for_device(self) -> None:
        """On the driver's thread, so that training does not wait."""
        if self._arrival is not None:
            self._arrival()
            self._arrival = None
            self._store.share(self)

    def copies(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, self._store.read(self), strict=True))


class Weights:
    """The model's state at one moment."""

    def __init__(
        self, blocks: list[Block], state_dict: dict[str, Any], names: dict[str, str]
    ) -> None:
        self.blocks = blocks
        self._state_dict = state_dict  # with None for the tensors that are in the blocks
        self._names = names  # of those, by their keys

    def state_dict(self) -> dict[str, Any]:
        """Tensors of its own, on the CPU. Tied ones stay tied."""
        tensors: dict[str, torch.Tensor] = {}
        for block in self.blocks:  # a later one has the newer values
            tensors |= block.copies()
        whole = copy.copy(self._state_dict)
        whole.update({key: tensors[name] for key, name in self._names.items()})
        return whole


class Store:
    """Frozen parameters are copied once, and all later `Weights` share that block."""

    def __init__(self, tensors: dict[str, torch.Tensor], max_pending: int) -> None:
        size = sum(tensor.nbytes + 64 for tensor in tensors.values()) + 4096
        self._lock = Lock()
        self._shared: list[weakref.ref[Block]] = []  # oldest first
        self._freed: deque[int] = deque()  # a finalizer may run anywhere, so it only reports
        self._arena: Arena | None = None
        self._shortage: OSError | None = None
        self._warned = False
        self._base: Block | None = None
        self._frozen: dict[str, tuple[int, bytes]] = {}  # as they are in the base
        self.in_use: deque[Weights] = deque()  # by jobs that have not finished
        try:
            self._arena = Arena((max_pending + _SPARE_COPIES) * size, largest=None)
        except OSError as error:
            self._shortage = error

    @property
    def descriptors(self) -> list[int]:
        return [self._arena.descriptor] if self._arena else []

    def copy(self, model: Module, tensors: dict[str, torch.Tensor]) -> Weights:
        """`model` is as the user gave it, so that the keys are those that it can load."""
        if self._base is None:
            frozen = {name: it for name, it in tensors.items() if _is_frozen(it)}
            self._base, self._frozen = Block(self, frozen), _marks(frozen)
        else:  # one that has changed once, as in an EMA, is not checked again
            now = _marks({name: tensors[name] for name in self._frozen})
            self._frozen = {name: mark for name, mark in now.items() if mark == self._frozen[name]}
        rest = {name: it for name, it in tensors.items() if name not in self._frozen}
        if not self._frozen and self._base.names:
            self._base = Block(self, {})
        state_dict, name_of = (
            model.state_dict(keep_vars=True),
            {id(v): k for k, v in tensors.items()},
        )
        names = {key: name_of[id(it)] for key, it in state_dict.items() if id(it) in name_of}
        for key, value in state_dict.items():
            state_dict[key] = None if key in names else pack((value,)).map(copy_array).unpack()[0]
        weights = Weights([self._base, Block(self, rest)], state_dict, names)
        self._warn_of_shortage()
        return weights

    def share(self, block: Block) -> bool:
        """Copy a block into the arena. Old results that the user still holds have to make room."""
        with self._lock:
            while self._arena is not None and block.names:
                while self._freed:
                    self._arena.free(self._freed.popleft())
                try:
                    stored = self._arena.put(block.packed)
                except OSError as error:
                    self._shortage = error
                    break
                if stored is not None:
                    block.packed = stored[0].map(copy_array)  # what the arena does not take
                    block.lease = weakref.finalize(block, self._freed.append, stored[1])
                    self._shared = [*filter(lambda it: it(), self._shared), weakref.ref(block)]
                    return True
                needed = {self._base, *(it for own in list(self.in_use) for it in own.blocks)}
                if (
                    oldest := next((it for it in self._blocks() if it not in needed), None)
                ) is None:
                    break
                self._take_out(oldest)
        return False

    def _blocks(self) -> list[Block]:
        return [block for it in self._shared if (block := it()) is not None and block.lease]

    def _take_out(self, block: Block) -> None:
        assert block.lease is not None
        block.packed = Packed(b"", self.read(block))
        block.lease()
        block.lease = None

    def read(self, block: Block) -> list[Any]:
        with self._lock:
            shared = self._arena if block.lease else None
            return (shared.get(block.packed) if shared else block.packed.map(copy_array)).leaves

    def _warn_of_shortage(self) -> None:
        if self._shortage is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"There is not enough shared memory ({self._shortage}), so the weights go to the "
                "validator by a slower route. The scores are the same.",
                EvalkitWarning,
                stacklevel=5,
            )

    def close(self) -> None:
        """Results that are still held keep their weights."""
        with self._lock:
            self._base = None
            self.in_use.clear()
            if self._arena is not None:
                try:
                    for block in self._blocks():
                        self._take_out(block)
                finally:
                    self._arena.close()
                    self._arena = None


def _is_frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad


def _marks(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[int, bytes]]:
    sums = checksums(list(tensors.values()))
    return {
        name: (version_of(it), sum) for (name, it), sum in zip(tensors.items(), sums, strict=True)
    }
