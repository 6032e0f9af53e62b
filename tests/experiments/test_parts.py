"""`subset`, `time_limit` and `intervals`."""

import math
import time

import numpy as np
import pytest
import torch
import torchmetrics
from helpers import STRATEGIES
from ignite.metrics import Accuracy
from scipy import stats
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import evalkit
from evalkit import EvalkitWarning, InputError, Settings, evaluate
from evalkit.experiments.parts import tally
from evalkit.experiments.parts.jackknife import jackknife
from evalkit.metrics import Apply, Classification, Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")


def same(inputs):
    return inputs


def numbers(count, size=8, **options):
    return DataLoader([(float(it), it) for it in range(count)], size, **options)


def guesses(count=600, classes=3):
    """Sorted by class, and the later classes are harder."""
    truth, random = torch.arange(count) * classes // count, torch.Generator().manual_seed(0)
    wrong = torch.rand(count, generator=random) < 0.1 + 0.6 * truth / classes
    scores = torch.nn.functional.one_hot((truth + wrong) % classes, classes).float()
    return DataLoader(list(zip(scores, truth, strict=True)), 50)


def flat(batches):
    return sorted(it for batch in batches for it in batch)


SEEN = {"seen": PerBatch(lambda _, target: target.tolist(), flat), "mean": Mean(lambda x, _: x)}


class Stream(IterableDataset):
    def __iter__(self):
        return iter((float(it), it) for it in range(100))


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


def test_a_part_says_so_everywhere(tmp_path):
    result = evaluate(same, numbers(500), SEEN, subset=0.1)
    result.to_html(tmp_path / "page.html")
    for shown in (repr(result), result._repr_html_(), (tmp_path / "page.html").read_text()):
        assert "partial" in shown and "50 of 500 samples" in shown and "The whole would" in shown
    assert not result.complete and result.projected_seconds > result.profile.wall
    whole = evaluate(same, numbers(30), SEEN, subset=99)
    assert whole.complete and whole.projected_seconds is None and "partial" not in repr(whole)
    assert evaluate(same, numbers(30), SEEN).intervals is None


@pytest.mark.slow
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

    on_two = evaluate(same, numbers(203), SEEN, devices=["cpu"] * 2, **options)
    for result in (on_two, *evalkit.launch(on_rank, devices=["cpu"] * 3)):
        assert result.metrics == serial.metrics and not result.complete
        assert result.intervals["mean"] == pytest.approx(serial.intervals["mean"])
        assert result.cases.equals(serial.cases)


def test_a_time_limit_scores_the_start_of_the_same_draw(monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    def slow(inputs):
        clock.now += 1
        return inputs

    monkeypatch.setattr(tally, "time", clock := Clock())
    result = evaluate(slow, numbers(1000), SEEN, time_limit=25)
    assert result.metrics["seen"] == evaluate(same, numbers(1000), SEEN, subset=200).metrics["seen"]
    low, high = result.intervals["mean"]
    assert not result.complete and low < 499.5 < high
    assert evaluate(slow, numbers(100), SEEN, time_limit=1000).complete


def test_a_stream_gives_its_first_batches_with_a_warning_and_no_interval():
    with pytest.warns(EvalkitWarning, match="its first batches are scored"):
        result = evaluate(same, DataLoader(Stream(), 2), SEEN, subset=50)
    assert result.metrics["seen"] == list(range(50)) and not result.complete
    assert math.isnan(result.intervals["mean"][0]) and "no random draw" in result.notes[0]
    assert evaluate(same, DataLoader(Stream(), 2), SEEN, subset=500).complete
    assert evaluate(same, DataLoader(Stream(), 2), SEEN, intervals=True).intervals["mean"][0] > 0
    with pytest.raises(InputError, match="Pass a number of samples"):
        evaluate(same, DataLoader(Stream(), 2), SEEN, subset=0.5)


def test_a_list_of_batches_keeps_them_whole():
    result = evaluate(same, list(numbers(400, 4)), SEEN, subset=120)
    seen = result.metrics["seen"]
    assert len(seen) == 120 and len({it // 4 for it in seen}) == 30 and seen[-1] > 300
    assert result.intervals["mean"][0] < result.metrics["mean"]
    few = evaluate(same, list(numbers(400, 100)), SEEN, intervals=True)
    assert "too few batches" in few.notes[0]


@pytest.mark.parametrize("bad", [0, -1, 1.5, 0.0, True, "10%", math.nan])
def test_a_bad_subset(bad):
    with pytest.raises(InputError, match="subset must be a share"):
        evaluate(same, numbers(4), SEEN, subset=bad)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_kind_of_metric_gets_the_same_interval_and_keeps_its_score(strategy):
    metrics = {
        "ours": Classification(3),
        "merges": torchmetrics.Accuracy("multiclass", num_classes=3),
        "in order": Accuracy(),
        "nested": Apply(lambda *it: it, {"mean": Mean(lambda x, y: (x.argmax(1) == y).double())}),
    }
    result = evaluate(same, guesses(), metrics, intervals=True, strategy=strategy)
    plain = evaluate(same, guesses(), metrics).metrics
    assert result.complete and result.metrics["ours"] == plain["ours"]
    assert result.metrics["in order"] == plain["in order"]
    ours = result.intervals["ours"]
    for theirs in (
        *map(result.intervals.get, ("merges", "in order")),
        result.intervals["nested"]["mean"],
    ):
        assert theirs == pytest.approx(ours["accuracy"], rel=1e-4)
    exact = stats.binomtest(round(600 * plain["in order"]), 600).proportion_ci()
    assert np.diff(ours["accuracy"]) == pytest.approx(exact.high - exact.low, rel=0.35)
    assert all(low < high for low, high in ours["per_class"]["recall"])
    assert np.isnan(ours["per_class"]["support"]).all() and not result.notes


def test_a_samples_tokens_stay_together_even_in_a_flat_output():
    def flattened(model, batch):
        return batch[0].repeat_interleave(50)

    options = {"predict": flattened, "truth": lambda batch: flattened(None, batch)}
    tokens = evaluate(same, numbers(200), {"mean": SEEN["mean"]}, intervals=True, **options)
    samples = evaluate(same, numbers(200), SEEN, intervals=True)
    assert tokens.intervals["mean"] == pytest.approx(samples.intervals["mean"])


def test_with_one_sample_in_each_block_it_is_students_interval():
    values = np.random.default_rng(0).normal(size=30)
    found = jackknife(values.mean(), (values.sum() - values) / 29, np.ones(30))
    assert found[:2] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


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


def test_a_pool_can_score_a_subset_but_has_no_intervals():
    with evalkit.AsyncEvaluator(SEEN) as pool:
        result = evaluate(same, numbers(100), pool, subset=30)
        assert len(result.metrics["seen"]) == 30 and "keeps no blocks" in result.notes[0]
        with pytest.raises(InputError, match="need the metrics themselves"):
            evaluate(same, numbers(100), pool, intervals=True)


@pytest.mark.parametrize("strategy", ["serial", "thread"])
@pytest.mark.parametrize("options", [{}, {"subset": 0.5, "ids": lambda batch: batch[1]}])
def test_after_ctrl_c_the_score_and_the_profile_so_far_can_be_had(strategy, options):
    def model(inputs):
        if len(seen) >= 24:
            raise KeyboardInterrupt
        seen.extend(inputs.long().tolist())
        return inputs

    seen = []
    with pytest.raises(KeyboardInterrupt) as caught:
        evaluate(model, numbers(320), SEEN, strategy=strategy, **options)
    result = caught.value.result
    assert result.metrics["seen"] == sorted(seen) and not result.complete
    assert result.profile.seconds["predict"] > 0 and "partial" in caught.value.__notes__[0]
    assert not options or result.cases.id.tolist() == sorted(seen)


def test_the_cost_of_the_intervals_is_neither_the_metrics_nor_in_the_projection():
    def slowly(values):
        time.sleep(0.02)
        return sum(values)

    metrics = {"it": PerBatch(lambda output, target: float(output.sum()), slowly)}
    result = evaluate(same, numbers(200), metrics, subset=0.5)
    assert result.projected_seconds < result.profile.seconds["compute"] - 0.02 * 5
    assert "slow-compute" not in [finding.kind for finding in result.profile.findings]
