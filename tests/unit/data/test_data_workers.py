import collections
import threading

import numpy as np
import pytest
import torch

from evalkit import DataWorkers, InputError

Pair = collections.namedtuple("Pair", "x y")


def up_to(count, make=lambda number: number):
    return lambda number: make(number) if number < count else None


def test_the_order_is_fixed_whatever_the_timing(background, gate):
    def first_is_last(number):
        (gate.wait if number == 0 else gate.open if number == 2 else int)()
        return number

    with DataWorkers(up_to(8, first_is_last), workers=3, strategy=background) as source:
        assert list(source) == list(source) == list(range(8))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x.numpy(), lambda x: x),
        (lambda x: Pair(x, x.numpy()), lambda pair: pair.y),
        (lambda x: {"a": (x, x), "ids": x.tolist()}, lambda batch: np.array(batch["ids"])),
    ],
)
def test_chunks_are_regrouped_and_the_tail_is_kept(wrap, unwrap):
    chunks = torch.arange(23).split([3, 0, 11, 1, 8])
    batches = list(DataWorkers(up_to(5, lambda number: wrap(chunks[number])), batch_size=5))
    assert [unwrap(b).tolist() for b in batches] == [
        part.tolist() for part in torch.arange(23).split(5)
    ]
    assert type(batches[0]) is type(wrap(chunks[0]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": torch.ones(2, 3), "y": torch.ones(1)}, r"chunk 1, the field \['y'\] has 1 samples"),
        (
            {"x": torch.ones(2, 4), "y": torch.ones(2)},
            r"chunk 1, the field \['x'\].*\(n, 4\).*\(n, 3\)",
        ),
        ({"x": torch.ones(2, 3), "y": torch.ones(2).long()}, r"chunk 1, the field \['y'\].*int64"),
        ({"x": torch.ones(2, 3)}, r"chunk 1, the field \['y'\] is missing"),
        ({"x": torch.ones(2, 3), "y": 5}, r"chunk 1, the field \['y'\] is a int"),
    ],
)
def test_chunks_that_do_not_fit_are_named(second, message):
    chunks = [{"x": torch.ones(2, 3), "y": torch.ones(2)}, second]
    with pytest.raises(InputError, match=message):
        list(DataWorkers(up_to(2, chunks.__getitem__), batch_size=3))
    assert len(list(DataWorkers(up_to(2, chunks.__getitem__)))) == 2


def test_a_list_of_arrays_is_not_guessed_at():
    with pytest.raises(InputError, match="fields or samples"):
        list(DataWorkers(lambda _: [torch.ones(3, 2)] * 4, batch_size=2))


def test_each_batch_goes_to_exactly_one_consumer():
    together, shares = threading.Barrier(3), [[], [], []]

    def consume(share):
        for batch in source:
            share.append(batch)
            if len(share) == 1:
                together.wait()

    with DataWorkers(up_to(300)) as source:
        consumers = [threading.Thread(target=consume, args=(share,)) for share in shares]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, consumers))
    assert all(shares) and sorted(batch for share in shares for batch in share) == list(range(300))


def test_train_and_val_stop_and_restart_independently():
    with DataWorkers(lambda n: n, name="train") as train, DataWorkers(up_to(3), name="val") as val:
        steps = iter(train)
        for epoch in range(3):
            assert next(steps) == epoch
            assert next(iter(val)) == 0  # and dropped: no stale item starts the next pass
            assert list(val) == [0, 1, 2] and val.stop()
        train.stop()
        with pytest.raises(InputError, match="stopped before the end"):
            next(steps)
        assert next(iter(train)) == 0


def test_an_error_comes_after_the_samples_before_it(background):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(
            DataWorkers(lambda n: torch.tensor([6 // (3 - n)]), batch_size=2, strategy=background)
        )
    assert [batch.tolist() for batch in seen] == [[2, 3], [6]]


def test_each_pass_reads_the_data_as_it_is_then_even_from_one_buffer(background):
    def fetch(number):
        return buffer.fill_(number * scale[0]) if number < 6 else None

    buffer, scale = torch.zeros(1), [0]
    with DataWorkers(fetch, workers=1, strategy=background) as source:
        for scale[0] in (1, 2):
            assert torch.cat(list(source)).tolist() == [n * scale[0] for n in range(6)]
