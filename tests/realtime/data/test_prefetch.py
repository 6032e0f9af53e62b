import threading

import pytest
import torch
from helpers import eventually
from unit.data.test_prefetch import Endless

from evalkit import EvalkitWarning, prefetch


@pytest.mark.parametrize(
    ("options", "ahead"),
    [({"queue_size": 3}, 3), ({"queue_size": 99, "max_bytes": 9000}, 2), ({"max_bytes": 1}, 1)],
)
def test_a_stalled_consumer_bounds_the_queue_and_loses_nothing(options, ahead):
    source = Endless(lambda number: {"x": torch.full((500,), number)})
    with prefetch(source, **options) as batches:
        items = iter(batches)
        next(items)
        assert eventually(lambda: source.made == 1 + ahead + 1)  # taken, queued, and in hand
        assert not eventually(lambda: source.made > ahead + 2, 0.1)
        assert [int(next(items)["x"][0]) for _ in range(9)] == list(range(1, 10))
        assert batches.stats.blocked_full > 0.05


def test_a_stalled_source_gets_a_warning_with_its_stack_and_then_a_timeout():
    release = threading.Event()

    def slow_disk():
        yield release.wait()

    with prefetch(slow_disk(), stall_after=0, timeout=0.6) as batches:
        with (
            pytest.warns(EvalkitWarning, match="slow_disk"),
            pytest.raises(TimeoutError, match="slow_disk"),
        ):
            list(batches)
        release.set()
