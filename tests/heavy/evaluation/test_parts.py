"""`subset`, `time_limit` and `intervals`."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from unit.evaluation.test_parts import guesses

from evalkit import EvalkitWarning, evaluate
from evalkit.metrics import Classification, Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")


def same(inputs):
    return inputs


def numbers(count, size=8, **options):
    return DataLoader([(float(it), it) for it in range(count)], size, **options)


def flat(batches):
    return sorted(it for batch in batches for it in batch)


SEEN = {"seen": PerBatch(lambda _, target: target.tolist(), flat), "mean": Mean(lambda x, _: x)}


def speakers(random, shuffle):
    """25 of 40 samples each. The true accuracy is 0.8."""
    who, truth = np.arange(1000) // 40, random.integers(2, size=1000)
    wrong = random.random(1000) > random.beta(4, 1, 25)[who]
    order = random.permutation(1000) if shuffle else np.arange(1000)
    columns = (torch.as_tensor(it[order]).split(250) for it in (truth ^ wrong, truth, who))
    return list(zip(*columns, strict=True))


@pytest.mark.parametrize(("option", "shuffle"), [("groups", True), ("ids", False)])
def test_intervals_hold_with_many_samples_for_each_speaker(option, shuffle):
    random, held = np.random.default_rng(0), Counter()
    metrics = {"mean": Mean(lambda x, y: (x == y).double()), "labels": Classification(2)}
    options = {"truth": lambda batch: batch[1], option: lambda batch: batch[2], "intervals": True}
    for _ in range(50):
        found = evaluate(same, speakers(random, shuffle), metrics, **options).intervals
        for name, (low, high) in (("mean", found["mean"]), ("f1", found["labels"]["f1"])):
            held[name] += low < 0.8 < high and high - low < 0.25
    assert min(held.values()) >= 44


def recall_among_the_drawn(batches):
    queries, documents = map(torch.cat, zip(*batches, strict=True))
    nearest = torch.cdist(queries, documents).argsort(1).argsort(1).diagonal()
    return float((nearest + 1.0).log().mean())


def test_an_interval_that_would_mislead_is_withheld():
    documents = torch.randn(2000, 4, generator=(random := torch.Generator().manual_seed(0)))
    queries = documents + torch.randn(2000, 4, generator=random)
    ranking = DataLoader(list(zip(queries, documents, strict=True)), 32)
    for loader, metric, subset, reason in (
        (guesses(2000, 50), Classification(50), 200, "biases a macro average"),
        (ranking, PerBatch(lambda *it: it, recall_among_the_drawn), 800, "it is biased"),
        (numbers(100), SEEN["mean"], 10, "too few samples"),
        (
            numbers(400),
            Mean(lambda x, _: (x % 100 > 0).double()),
            1.0,
            "Nearly all samples say the same",
        ),
        (numbers(400), Mean(lambda x, _: 1 / x), 1.0, "not a finite number"),
    ):
        with pytest.warns(EvalkitWarning, match=reason):
            result = evaluate(same, loader, {"it": metric}, subset=subset)
        found = result.intervals["it"]
        assert math.isnan((found["f1"] if isinstance(found, dict) else found)[0])
        assert reason in " ".join(repr(result).split())
