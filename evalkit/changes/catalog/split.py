import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from evalkit.batches.layout import lists_of_samples
from evalkit.changes.change import Alters, Call, Change, Seen
from evalkit.changes.pieces import Pieces, by_rows, joined

_FILLS_A_CPU = 0.25  # seconds for a piece. A larger one outgrows the caches, and less is slower.
_FEWEST_ROWS = 2  # as `squeeze()` would drop the axis of one


class Split(Change):
    """Run a large batch in pieces of at most this many rows."""

    name, alters, order, separates_rows = "split", Alters.ROUNDING, 4, True
    is_setting = can_be_tuned = is_usual = False
    kind_of_finding = "large-batches"

    @classmethod
    def for_a_call(cls, seen: Seen) -> Iterable[Change]:
        rows, _ = lists_of_samples(seen.inputs)
        size = max(2 ** round(math.log2(rows * _FILLS_A_CPU / seen.seconds or 1)), _FEWEST_ROWS)
        if seen.device.type != "cpu" or 2 * size > rows:
            return []
        by_rows(seen.output, rows)
        return [cls(size)]

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        def changed(model: Any, inputs: Any) -> Any:
            pieces = Pieces(inputs)
            count = math.ceil(pieces.rows / self.value)
            count = min(count, pieces.rows // min(self.value, _FEWEST_ROWS))
            if count < 2:
                return call(model, inputs)
            ends = itertools.pairwise(pieces.rows * at // count for at in range(count + 1))
            parts = [by_rows(call(model, pieces.take(slice(a, b))), b - a) for a, b in ends]
            return joined(parts).unpack()[0]

        yield changed

    def for_good(self, device: str) -> str:
        return (
            f"Lower the batch size until the model gets {self.value} rows in a call, and weight "
            "each batch by its samples."
        )
