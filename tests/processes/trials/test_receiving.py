"""A loader's next batch is taken from real workers, on a thread."""

import pytest
from helpers import eventually
from torch.utils.data import BatchSampler, DataLoader

from evalkit.trials.faster.receiving import Receiver


def all_but_seven(numbers):
    if 7 in numbers:
        raise ValueError("seven")
    return numbers


def test_batches_and_errors_come_in_their_order_whenever_it_looks_ahead():
    batches, found = iter(DataLoader(range(12), num_workers=2, collate_fn=all_but_seven)), []
    for step in range(12):
        try:
            found += (batch := next(batches))
        except ValueError:
            found.append("error")
        if step % 4 < 3:
            Receiver.look_ahead(batches, batch)
    assert found == [*range(7), "error", *range(8, 12)] and not list(batches)


def test_the_workers_end_when_the_loop_is_left():
    batches = iter(DataLoader(range(100), num_workers=2))
    workers = batches._workers
    Receiver.look_ahead(batches, next(batches))
    del batches
    assert eventually(lambda: not any(it.is_alive() for it in workers))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"persistent_workers": True},
        {"batch_sampler": BatchSampler([1], 1, False)},
    ],
)
def test_it_stays_away_where_an_earlier_request_could_show(options):
    assert Receiver.suits(DataLoader(range(4), num_workers=1))
    assert not Receiver.suits(DataLoader(range(4), num_workers=1, **options))
