"""`subset`, `time_limit` and `intervals`."""

import random

import pytest
from helpers import STRATEGIES
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from unit.evaluation.test_parts import (
    SEEN,
    Stream,
    by_batch,
    guesses,
    hits,
    numbers,
    same,
    student,
)

import evalkit
from evalkit import InputError, Settings, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")


def test_a_subset_loads_only_its_samples_and_depends_only_on_the_seed():
    class Watched(list):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    loaded = []
    result = evaluate(same, DataLoader(Watched(numbers(500).dataset), 8), SEEN, subset=0.1)
    seen = result.metrics["seen"]
    assert sorted(loaded) == seen and len(set(seen)) == 50 and seen[-1] > 400
    for loader, options in (
        (numbers(500, 3, shuffle=True), {}),
        (evalkit.prefetch(numbers(500)), {}),
        (numbers(500), {"settings": Settings(batch_size=2, sort_by=lambda it: -it[1])}),
        *((numbers(500), {"strategy": it}) for it in STRATEGIES),
    ):
        other = evaluate(same, loader, SEEN, subset=50, **options)
        assert other.metrics["seen"] == seen
        assert other.intervals["mean"] == pytest.approx(result.intervals["mean"])
    assert evaluate(same, numbers(500), SEEN, subset=50, seed=1).metrics["seen"] != seen


def test_ranks_draw_the_same():
    options = {"subset": 0.2, "ids": lambda batch: batch[1]}
    serial = evaluate(same, numbers(203), SEEN, **options)

    def on_rank(rank):
        data = numbers(203).dataset
        split = DataLoader(data, 8, sampler=DistributedSampler(data))
        limited = evaluate(same, numbers(203), SEEN, time_limit=0, distributed=True)
        assert limited.batches == 3 and not limited.complete
        with pytest.raises(InputError, match="each rank has its own"):
            evaluate(same, DataLoader(data, sampler=[rank.index]), SEEN, subset=1, distributed=True)
        return evaluate(same, split, SEEN, distributed=True, **options)

    stream = DataLoader(Stream(), 4)
    here, there = (
        evaluate(same, stream, SEEN, subset=40, devices=it) for it in (None, ["cpu"] * 2)
    )
    assert here.metrics == there.metrics and "40 of 100 samples" in repr(there)
    on_two = evaluate(same, numbers(203), SEEN, devices=["cpu"] * 2, **options)
    for result in (on_two, *evalkit.launch(on_rank, devices=["cpu"] * 3)):
        assert result.metrics == serial.metrics and not result.complete
        assert result.intervals["mean"] == pytest.approx(serial.intervals["mean"])
        assert result.cases.equals(serial.cases)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subset_of_a_stream_is_drawn_over_all_of_it(workers):
    def model(inputs):
        sizes.append(len(inputs))
        return inputs

    sizes, loader = [], DataLoader(Stream(), 16, num_workers=workers)
    result = evaluate(model, loader, SEEN, subset=40)
    seen, (low, high) = result.metrics["seen"], result.intervals["mean"]
    assert sizes == [16, 16, 8] and len(set(seen)) == 40 and seen[0] < 10 and seen[-1] > 90
    assert low < 49.5 < high and not result.complete and "40 of 100 samples" in repr(result)
    assert evaluate(same, DataLoader(Stream(), 3), SEEN, subset=40).metrics["seen"] == seen
    share = evaluate(same, loader, SEEN, subset=0.3).metrics["seen"]
    assert 27 < len(share) < 33 and share[0] < 20 and share[-1] > 80
    assert evaluate(same, loader, SEEN, subset=500).complete


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("size", [30, 5])
def test_other_metrics_get_intervals_from_whole_batches(strategy, size):
    rows = random.Random(0).sample(guesses().dataset, 600)
    result = evaluate(same, DataLoader(rows, size), by_batch(), intervals=True, strategy=strategy)
    each = hits(*default_collate(rows))
    assert result.intervals.pop("mean") == pytest.approx(
        student(each.view(-1, size).mean(1)), rel=0.01
    )
    runs = each.view(min(600 // size, 30), -1).mean(1)
    for found in result.intervals.values():
        assert found == pytest.approx(student(runs), rel=0.01)
