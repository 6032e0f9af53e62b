"""`shard` for frameworks, whose loops need every rank to take the same number of steps."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from evalkit.base.errors import InputError
from evalkit.distributed.sharding import Shard, serial_length, shard


class EvenShard:
    """This rank's batches, and then a filler if it has one fewer. Only `real` ones are scored."""

    def __init__(self, source: Any) -> None:
        self._source = source.source if isinstance(source, Shard) else source
        self._own = shard(self._source)
        self._own.audited = False  # a framework may stop early, as for a sanity check
        self._total = serial_length(self._source) or 0
        if not self._total:
            raise InputError(
                "To share these batches among ranks, they must have a length above 0. If they "
                "already deal themselves out, pass presharded=True."
            )

    def __len__(self) -> int:
        return -(-self._total // dist.get_world_size())

    def is_real(self, step: int) -> bool:
        return step * dist.get_world_size() + dist.get_rank() < self._total

    def __iter__(self) -> Iterator[Any]:
        steps, batch = 0, None
        for steps, batch in enumerate(self._own, 1):  # noqa: B007
            yield batch
        if steps < len(self):
            yield batch if steps else next(iter(self._source))
