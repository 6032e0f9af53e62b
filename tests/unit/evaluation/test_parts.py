"""`subset`, `time_limit` and `intervals`."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torchmetrics
from helpers import Ordered
from ignite.metrics import Accuracy
from scipy import stats
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

import evalkit
from evalkit import InputError, evaluate
from evalkit.evaluation.parts.jackknife import jackknife
from evalkit.metrics import AUROC, Apply, Classification, Mean, PerBatch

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


def hits(scores, truth):
    return (scores.argmax(1) == truth).double()


def student(values):
    return tuple(stats.ttest_1samp(np.asarray(values), 0).confidence_interval())


def flat(batches):
    return sorted(it for batch in batches for it in batch)


SEEN = {"seen": PerBatch(lambda _, target: target.tolist(), flat), "mean": Mean(lambda x, _: x)}


class Stream(IterableDataset):
    def __iter__(self):
        return iter((float(it), it) for it in range(100))


def test_a_part_says_so_everywhere(tmp_path):
    result = evaluate(same, numbers(500), SEEN, subset=0.1)
    result.to_html(tmp_path / "page.html")
    for shown in (repr(result), result._repr_html_(), (tmp_path / "page.html").read_text()):
        assert "partial" in shown and "50 of 500 samples" in shown and "The whole would" in shown
    assert not result.complete and result.projected_seconds > result.profile.wall
    whole = evaluate(same, numbers(30), SEEN, subset=99)
    assert whole.complete and whole.projected_seconds is None and "partial" not in repr(whole)
    assert evaluate(same, numbers(30), SEEN).intervals is None


def test_a_time_limit_scores_the_start_of_the_same_draw(clock):
    def slow(inputs):
        clock.pass_(1)
        return inputs

    result = evaluate(slow, numbers(1000), SEEN, time_limit=24.5)
    assert result.metrics["seen"] == evaluate(same, numbers(1000), SEEN, subset=200).metrics["seen"]
    low, high = result.intervals["mean"]
    assert not result.complete and low < 499.5 < high
    assert evaluate(slow, numbers(100), SEEN, time_limit=1000).complete


def test_a_generator_has_its_batches_drawn_even_if_it_refills_one_buffer():
    def batches():
        buffer = torch.empty(4)
        for start in range(0, 400, 4):
            yield buffer.copy_(torch.arange(start, start + 4)), buffer.long()

    result = evaluate(same, batches(), SEEN, subset=80)
    seen = result.metrics["seen"]
    assert len({it // 4 for it in seen}) == 20 and seen[-1] > 300
    assert result.metrics["mean"] == pytest.approx(np.mean(seen))


def test_a_share_of_a_short_stream_is_at_least_one_batch():
    batches = [(torch.ones(2), torch.full([2], it)) for it in range(3)]
    first = {"it": PerBatch(lambda _, target: target[0].item(), tuple)}
    drawn = {
        evaluate(same, iter(batches), first, subset=0.01, seed=it).metrics["it"] for it in range(20)
    }
    assert drawn == {(0,), (1,), (2,)}


def test_a_time_limit_cannot_draw_from_a_stream():
    with pytest.raises(InputError, match="can only be read from its start"):
        evaluate(same, DataLoader(Stream(), 2), SEEN, time_limit=1)


def test_a_subset_keeps_the_batch_size_and_all_of_the_data_is_the_plain_run():
    batches = {"it": PerBatch(lambda _, target: target.tolist())}
    drawn = evaluate(same, numbers(1000, 100), batches, subset=0.25).metrics["it"]
    assert list(map(len, drawn)) == [100, 100, 50]
    loader = numbers(50, shuffle=True, drop_last=True)
    for subset in (1.0, 50, 99):
        plain = evaluate(same, loader, batches).metrics
        assert evaluate(same, loader, batches, subset=subset).metrics == plain


def test_a_list_of_batches_keeps_them_whole():
    result = evaluate(same, list(numbers(400, 4)), SEEN, subset=120)
    seen = result.metrics["seen"]
    assert len(seen) == 120 and len({it // 4 for it in seen}) == 30 and seen[-1] > 300
    means = np.reshape(seen, (30, 4)).mean(1)  # the batches were drawn, and not their samples
    assert result.intervals["mean"] == pytest.approx(student(means), rel=0.01)


@pytest.mark.parametrize("bad", [0, -1, 1.5, 0.0, True, "10%", math.nan])
def test_a_bad_subset(bad):
    with pytest.raises(InputError, match="subset must be a share"):
        evaluate(same, numbers(4), SEEN, subset=bad)


def test_built_in_metrics_get_intervals_from_four_batches_that_are_sorted_by_class(strategy):
    metrics = {
        "ours": Classification(3),
        "nested": Apply(lambda *it: it, {"mean": Mean(hits), "in order": Accuracy()}),
        "auroc": Apply(lambda scores, truth: (scores[:, 1], truth == 1), AUROC()),
    }
    loader = DataLoader(guesses().dataset, 150)
    result = evaluate(same, loader, metrics, intervals=True, strategy=strategy)
    ours, expected = result.intervals["ours"], student(hits(*default_collate(loader.dataset)))
    assert ours["accuracy"] == pytest.approx(expected)
    assert result.intervals["nested"]["mean"] == pytest.approx(expected)
    for low, high in (ours["f1"], ours["iou"], result.intervals["auroc"]):
        assert 0.04 < high - low < 0.13
    assert np.isnan(ours["per_class"]["support"]).all()
    assert len(result.notes) == 1 and "nested/in order. The metric has no merge" in result.notes[0]
    again = evaluate(same, DataLoader(loader.dataset, 7, True), metrics, intervals=True, seed=1)
    assert again.intervals["ours"]["f1"] == pytest.approx(ours["f1"])


class Hits:
    """A user's own, with several kinds of state."""

    def reset(self):
        self.right, self.by_class, self.values, self.total = 0, Counter(), [], None

    def update(self, output, target):
        self.right += int(hits(output, target).sum())
        self.by_class.update(target.tolist())
        self.values.append(hits(output, target))
        self.total = len(target) + (torch.zeros(()) if self.total is None else self.total)

    def merge(self, other):
        self.right, self.by_class = self.right + other.right, self.by_class + other.by_class
        self.values = self.values + other.values
        if other.total is not None:
            self.total = other.total + (0 if self.total is None else self.total)

    def compute(self):
        assert self.by_class.total() == self.total == sum(map(len, self.values))
        return self.right / self.by_class.total()


def by_batch():
    return {
        "mean": Mean(lambda *it: hits(*it).mean()),
        "own": Hits(),
        "sums": torchmetrics.Accuracy("multiclass", num_classes=3),
        "lists": Apply(lambda *it: (hits(*it), it[1] * 0.0), torchmetrics.MeanAbsoluteError()),
        "each": PerBatch(hits, lambda them: float(torch.cat(them).mean())),
    }


@pytest.mark.parametrize(
    ("size", "shuffle", "options", "reason"),
    [
        (150, True, {}, "too few batches"),
        (50, False, {}, "those are ordered"),
        (4, False, {}, "those are ordered"),
        (20, True, {"groups": lambda batch: batch[1]}, "in several batches"),
    ],
)
def test_whole_batches_give_no_interval_where_it_would_mislead(size, shuffle, options, reason):
    loader = DataLoader(guesses().dataset, size, shuffle)
    result = evaluate(same, loader, by_batch(), intervals=True, **options)
    assert np.isnan(list(result.intervals.values())).all()
    assert reason in result.notes[0] and 'reduction="none"' in result.notes[0]


def test_batches_that_are_ordered_only_by_difficulty_give_no_interval():
    loader = DataLoader([(float(it), 0) for it in range(600)], 6)
    metrics = {"mean": Mean(lambda x, _: x.mean())}
    metrics["own"] = PerBatch(lambda x, _: float(x.mean()), np.mean)
    (note,) = evaluate(same, loader, metrics, intervals=True).notes
    assert "mean, own" in note and "those are ordered" in note


def test_tokens_that_are_picked_out_stay_with_their_batch():
    def picked(output, target):
        return output[target != 1], target[target != 1]

    metrics = {"it": Apply(picked, {"labels": Classification(3), "mean": Mean(hits)})}
    loader = DataLoader(random.Random(0).sample(guesses().dataset, 600), 20)
    found = evaluate(same, loader, metrics, intervals=True).intervals["it"]
    assert found["labels"]["accuracy"] == pytest.approx(found["mean"], abs=0.02)


def test_a_group_is_one_draw_in_a_subset_too():
    loader = DataLoader([(float(it // 40), it // 40) for it in range(1000)], 64)
    result = evaluate(same, loader, SEEN, subset=0.5, groups=lambda batch: batch[1])
    assert result.intervals["mean"] == pytest.approx(student(np.arange(25)), rel=0.1)
    few = evaluate(same, loader, {"it": SEEN["mean"]}, groups=lambda batch: batch[1] // 5)
    assert "too few groups" in few.notes[0]
    with pytest.raises(InputError, match="groups= gave 1 groups for a batch of 64"):
        evaluate(same, loader, SEEN, groups=lambda batch: ["all"])


def test_a_samples_tokens_stay_together_even_in_a_flat_output():
    def flattened(model, batch):
        return batch[0].repeat_interleave(50)

    options = {"predict": flattened, "truth": lambda batch: flattened(None, batch)}
    tokens = evaluate(same, numbers(200), {"mean": SEEN["mean"]}, intervals=True, **options)
    samples = evaluate(same, numbers(200), SEEN, intervals=True)
    assert tokens.intervals["mean"] == pytest.approx(samples.intervals["mean"])


@pytest.mark.parametrize("flatten", [False, True])
def test_a_loss_for_each_token_counts_each_sample_by_its_tokens(flatten):
    def loss(output, target):
        if flatten:
            return cross_entropy(output.flatten(0, 1), target.flatten(), reduction="none")
        return cross_entropy(output.mT, target, reduction="none")

    chance = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 21, (400, 1), generator=chance)
    logits = torch.randn(400, 20, 3, generator=chance) * lengths[..., None] / 5
    truth = torch.where(torch.arange(20) < lengths, 0, -100)
    loader = DataLoader(list(zip(logits, truth, range(400), strict=True)), 100)
    options = {"truth": lambda batch: batch[1], "ids": lambda batch: batch[2]}
    result = evaluate(same, loader, {"it": Mean(loss)}, intervals=True, **options)
    totals, tokens = loss(logits, truth).view(400, 20).sum(1), lengths[:, 0]
    score = totals.sum() / tokens.sum()
    expected = student(score + (totals - score * tokens) / tokens.double().mean())
    assert result.intervals["it"] == pytest.approx(expected, rel=1e-3)
    np.testing.assert_allclose(result.cases.it, totals / tokens, rtol=1e-5)
    flatter = evaluate(lambda it: it / 2, loader, {"it": Mean(loss)}, **options)
    assert "is higher" in result.versus(flatter).verdict


def test_with_one_sample_in_each_block_it_is_students_interval():
    values = np.random.default_rng(0).normal(size=30)
    found = jackknife(values.mean(), (values.sum() - values) / 29, np.ones(30))
    assert found[:2] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_a_pool_can_score_a_subset_but_has_no_intervals():
    with evalkit.AsyncEvaluator(SEEN) as pool:
        result = evaluate(same, numbers(100), pool, subset=30)
        assert len(result.metrics["seen"]) == 30 and "keeps no blocks" in result.notes[0]
        with pytest.raises(InputError, match="need the metrics themselves"):
            evaluate(same, numbers(100), pool, intervals=True)


def test_the_cost_of_the_intervals_is_neither_the_metrics_nor_in_the_projection(clock):
    def slowly(values):
        clock.pass_(0.02)
        return sum(values)

    metrics = {"it": PerBatch(lambda output, target: float(output.sum()), slowly)}
    result = evaluate(same, numbers(200, 5), metrics, subset=0.5)
    assert result.projected_seconds < result.profile.seconds["compute"] - 0.02 * 5
    assert "slow-compute" not in [finding.kind for finding in result.profile.findings]


def test_a_part_of_a_loader_for_one_rank_is_of_that_ranks_samples():
    loader = numbers(80, sampler=DistributedSampler(range(80), 4, 1, shuffle=False))
    seen = evaluate(same, loader, SEEN, subset=0.5).metrics["seen"]
    assert len(seen) == 10 and set(seen) < set(range(1, 80, 4))


@pytest.mark.parametrize("collects", [False, True])
def test_the_projection_counts_warm_up_once_and_compute_as_it_grows(clock, collects):
    class Slow(Ordered):
        def update(self, output, target):
            self.seen += output.tolist() if collects else []

        def compute(self):
            clock.pass_(0.01 * len(self.seen) if collects else 3)
            return 0.5

    def run(**options):
        warm_up = iter([2.0])
        predict = lambda _, batch: clock.pass_(0.1 + next(warm_up, 0)) or batch[0]  # noqa: E731
        return evaluate(same, numbers(400, 5), {"it": Slow()}, predict=predict, **options)

    assert run(subset=0.1).projected_seconds == pytest.approx(run().profile.wall, rel=0.02)
