"""Keeps the ranks in step for a sharded model, whose every forward pass needs all of them.

The ranks meet before each batch, and before each outermost call of an FSDP module.

    A rank that has                       Does this, and drops the output
    run out of batches                    predicts its last batch again, or else another rank's
    ended its generation early            repeats its first call of the module that others call
    a part of a tensor-parallel model     predicts the batches of the other parts' ranks, in turns

So the data is shared out as for any model, and each rank scores only its own batches.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from evalkit.base.errors import InputError
from evalkit.batches.packing import Packed, copy_array, pack
from evalkit.batches.transfer import move_batch
from evalkit.changes.change import Call
from evalkit.changes.eval_mode import autocasting, current_autocasts
from evalkit.distributed import sharded_models
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.timing.phases import Phase, Wait

_FOR_OTHERS = Phase("predict", "for other ranks")


class _Wish(NamedTuple):
    module: int | None = None  # that this rank is about to call
    turn: int | None = None  # between batches: how many it has had, unless it has run out


class Lockstep:
    """Every rank creates one. `undo` leaves the model as it was."""

    def __init__(self, model: Module, device: torch.device, undo: contextlib.ExitStack) -> None:
        self._model, self._device, self._box = model, device, Mailbox.next("lockstep")
        self._rounds = undo.enter_context(Rounds(self._box))
        own = sharded_models.ranks_with_the_same_batch(model)
        self._groups: list[list[int]] = self._rounds.agree(sorted(own), _distinct)
        self._group = sorted(own)
        if sum(map(len, self._groups)) != self._box.world_size:
            raise InputError(
                "This model's parameters are on device meshes that overlap, as with expert "
                "parallelism, which is not supported. Evaluate a plain copy of the model."
            )
        self._modules = sharded_models.fsdp_modules(model)
        self._first_calls: dict[int, tuple[Packed, dict[str, torch.dtype]]] = {}
        self._depth = 0
        undo.callback(sharded_models.reshard, model)
        for index, module in enumerate(self._modules):
            before = torch.compiler.disable(functools.partial(self._before_call, index))
            after = torch.compiler.disable(self._after_call)
            undo.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            undo.enter_context(module.register_forward_hook(after, always_call=True))

    @property
    def leads_its_group(self) -> bool:
        return self._box.rank == self._group[0]

    def with_whole_outputs(self, call: Call) -> Call:
        return lambda model, inputs: pack(call(model, inputs)).map(sharded_models.whole).unpack()

    def in_turns(self, feed: Iterator[tuple[Any, Any]], call: Call) -> Iterator[tuple[Any, Any]]:
        """This rank's batches and inputs, each when the other ranks are ready for it."""
        own, done, last = next(feed, None), 0, None
        for step in itertools.count():
            turns = self._between_batches(None if own is None else done)
            owners = [_whose_turn(group, turns) for group in self._groups]
            if all(owner is None for owner in owners):
                return
            if step == 0:  # a group that has no data at all borrows a batch
                lender = next(owner for owner in owners if owner is not None)
                owners = [lender if owner is None else owner for owner in owners]
            owner = owners[self._groups.index(self._group)]
            if own is not None and owner == self._box.rank:
                last = pack(own[1])  # `predict` may change the containers
                takers = (it for it, by in zip(self._groups, owners, strict=True) if by == owner)
                for rank in set(itertools.chain(*takers)) - {owner}:
                    self._box.put(f"batch/{step}/{rank}", own[1])
                yield own
                own, done = next(feed, None), done + 1
                continue
            if owner is not None:
                with Wait.ranks:
                    inputs = self._box.receive(f"batch/{step}/{self._box.rank}", sender=owner)
                last = pack(move_batch(inputs, self._device))
            assert last is not None
            with _FOR_OTHERS:
                call(self._model, last.unpack())

    def _between_batches(self, turn: int | None) -> list[int | None]:
        return [wish.turn for wish in self._meet(_Wish(turn=turn))]

    def _before_call(self, index: int, module: Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            if index not in self._first_calls:  # a copy, as the call may fill a cache
                copied = pack((args, kwargs)).map(copy_array)
                self._first_calls[index] = copied, current_autocasts()
            self._meet(_Wish(module=index))

    def _after_call(self, *_: Any) -> None:
        self._depth -= 1

    def _meet(self, wish: _Wish) -> list[_Wish]:
        """Returns once this rank may go on, and until then makes the calls that others make."""
        while True:
            with Wait.ranks:
                wishes: list[_Wish] = self._rounds.agree(wish, list)
            due = min((it.module for it in wishes if it.module is not None), default=None)
            if due == wish.module:
                return wishes
            assert due is not None
            self._repeat(due)

    def _repeat(self, index: int) -> None:
        module = self._modules[index]
        if index not in self._first_calls:
            raise InputError(
                f"Another rank calls a sharded {type(module).__name__} that this rank has not "
                "called. Make predict= call the same sharded modules for every batch."
            )
        call, autocasts = self._first_calls[index]
        args, kwargs = call.map(copy_array).unpack()
        self._depth += 1  # so that the hooks take it for an inner call
        try:
            with _FOR_OTHERS, autocasting(autocasts):
                module(*args, **kwargs)
        finally:
            self._depth -= 1


def _distinct(groups: list[list[int]]) -> list[list[int]]:
    return [list(group) for group in dict.fromkeys(map(tuple, groups))]


def _whose_turn(group: list[int], turns: list[int | None]) -> int | None:
    waiting = [(turn, rank) for rank in group if (turn := turns[rank]) is not None]
    return min(waiting)[1] if waiting else None
