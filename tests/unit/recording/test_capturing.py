"""The profiler leaves a loader's batches as they are."""

import random

import pytest
import torch

import evalkit


class CountedByDrawing(torch.utils.data.Sampler):
    def __init__(self, source):
        self.shuffle, self.order, self.own = source, list(range(12)), random.Random(0)

    def __iter__(self):
        (random if self.shuffle == "global" else self.own).shuffle(self.order)
        return iter([self.order[at : at + 5] for at in range(0, 12, 5)])

    def __len__(self):
        return sum(1 for _ in self)


@pytest.mark.parametrize("source", ["global", "own"])
def test_a_sampler_that_draws_to_count_gives_the_same_batches(source):
    def loader():
        random.seed(0)
        return torch.utils.data.DataLoader(range(12), batch_sampler=CountedByDrawing(source))

    def two_epochs(batches):
        return [batch.tolist() for _ in range(2) for batch in batches]

    expected = two_epochs(loader())
    with evalkit.profiling():
        assert two_epochs(loader()) == expected
    seen, options = [], {"truth": len, "strategy": "auto", "progress": True}
    metrics = {"n": evalkit.metrics.PerBatch(max, len)}
    evalkit.evaluate(
        seen, loader(), metrics, predict=lambda m, it: m.append(it.tolist()) or 0, **options
    )
    assert seen == expected[:3]
