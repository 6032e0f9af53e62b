"""Gather, scatter and broadcast for small values, through the mailbox."""

import itertools
from collections.abc import Callable
from typing import Any, Self

from evalkit.distributed.mailbox import Mailbox
from evalkit.workers.failure import describe


class Rounds:
    """Rounds in which every rank takes part, in the same order. Rank 0 `leads` them."""

    def __init__(self, box: Mailbox) -> None:
        self._box, self._rounds = box, itertools.count()
        self.on_rank_zero, self.world_size = box.rank == 0, box.world_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._box.leave(describe(error))

    def gather(self, value: Any) -> list[Any] | None:
        """Every rank's value on rank 0, and None elsewhere."""
        box, name = self._box, next(self._rounds)
        if not self.on_rank_zero:
            box.put(f"{name}/{box.rank}", value)
            return None
        return [value, *(box.receive(f"{name}/{rank}", rank) for rank in range(1, box.world_size))]

    def scatter(self, values: list[Any] | None) -> Any:
        """Give each rank its item of rank 0's `values`."""
        box, name = self._box, next(self._rounds)
        if not self.on_rank_zero:
            return box.receive(f"{name}/{box.rank}", sender=0)
        assert values is not None
        for rank in range(1, box.world_size):
            box.put(f"{name}/{rank}", values[rank])
        return values[0]

    def broadcast(self, value: Any) -> Any:
        return self.scatter([value] * self.world_size)

    def agree(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """What rank 0 makes of every rank's value."""
        values = self.gather(value)
        return self.broadcast(values and decide(values))
