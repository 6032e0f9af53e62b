"""Large batches are shrunk before they are copied, and large tensors are sent once."""

import threading

import psutil
import pytest
import torch
import torchmetrics
from helpers import STRATEGIES
from torch.nn.functional import cross_entropy

import evalkit
from evalkit import AsyncEvaluator, BackgroundError, evaluate
from evalkit.metrics import Apply, Classification, Dice, Mean, PerBatch
from evalkit.metrics.adapters import adapt
from evalkit.metrics.contract import can_merge
from evalkit.report.profile import record_of


def words(count=3):
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(count, 4, 64, 2000, generator=random)
    return [(it, it[..., :2].argmax(-1) * it.argmax(-1)) for it in logits]


def for_words(shrink):
    return {
        "loss": Mean(lambda x, y: cross_entropy(x.flatten(0, 1), y.flatten()), shrink=shrink),
        "labels": Apply(lambda x, y: (x.mT, y), {"it": Classification(2000)}, shrink=shrink),
    }


def same(inputs):
    return inputs


@pytest.mark.parametrize("strategy", ["serial", "thread", "process"])
def test_only_what_the_metrics_need_is_copied(strategy):
    result = evaluate(same, words(), for_words(True), strategy=strategy)
    assert repr(result.metrics) == repr(evaluate(same, words(), for_words(False)).metrics)
    assert record_of(result.profile).scoring.batch_bytes < 10_000 and result.samples == 12


def test_built_ins_shrink_by_themselves_unless_another_metric_needs_the_scores():
    batches = [(x.mT[:, :1500].contiguous(), y % 1500) for x, y in words()]
    metrics = {"a": Classification(1500), "b": Dice(1500)}
    for more, is_small in (({}, True), ({"c": Classification(1500, top_k=[2])}, False)):
        result = evaluate(same, batches, metrics | more, strategy="thread", workers=1)
        assert repr(result.metrics) == repr(evaluate(same, batches, metrics | more).metrics)
        assert (record_of(result.profile).scoring.batch_bytes < 10_000) == is_small


def test_a_metrics_own_shrink_runs_on_the_calling_thread_and_errors_keep_their_form():
    class Largest(PerBatch):
        def shrink(self, output, target):
            return output.max(), threading.current_thread().name

    metrics = {"it": Largest(lambda value, thread: (float(value.max()), thread))}
    found = evaluate(same, words(1), metrics, strategy="thread").metrics["it"]
    assert found == [(words(1)[0][0].max(), "MainThread")]
    with pytest.raises(BackgroundError, match="'it' failed on batch 0"):
        evaluate(same, words(1), {"it": Classification(7)}, strategy="thread")


@pytest.mark.slow
def test_ranks_share_a_large_model_until_they_write_to_it(descriptors):
    model = torch.nn.Linear(4096, 4096)
    expected = model.weight.sum().item()

    def on_rank(rank):
        own = sum(it.anonymous for it in psutil.Process().memory_maps() if "evalkit" in it.path)
        model.weight.data += rank.index
        torch.distributed.barrier()
        return own, model.weight.mean().item() - rank.index

    evalkit.launch(lambda rank: 0, devices=["cpu"])
    before = descriptors()
    for own, mean in evalkit.launch(on_rank, devices=["cpu"] * 2):
        assert own == 0 and mean == pytest.approx(expected / 4096**2, abs=1e-4)
    assert model.weight.sum().item() == expected and descriptors() == before


def test_a_large_state_in_a_worker_is_its_own():
    class Histogram:
        def __init__(self):
            self.counts = torch.zeros(2**18)

        def reset(self):
            self.counts.zero_()

        def update(self, index):
            self.counts[index] += 1

        def merge(self, other):
            self.counts += other.counts

        def compute(self):
            return self.counts.sum().item()

    with AsyncEvaluator({"it": Histogram()}, strategy="process", workers=2) as pool:
        for epoch in (30, 7):
            pool.reset()
            for index in range(epoch):
                pool.update(index)
            assert pool.compute() == {"it": epoch}


def with_lists():
    return {
        "joined": torchmetrics.CatMetric(),
        "bleu": torchmetrics.text.BLEUScore(),
        "auroc": torchmetrics.AUROC("binary"),
        "ndcg": torchmetrics.retrieval.RetrievalNormalizedDCG(),
    }


@pytest.mark.parametrize(
    "options", [*({"strategy": it} for it in STRATEGIES), {"devices": ["cpu"] * 3}]
)
def test_torchmetrics_lists_are_spread_and_come_back_in_batch_order(options):
    assert all(can_merge(adapt(it, name)) for name, it in with_lists().items())
    batches = [(torch.tensor([float(it)]), 0) for it in range(40)]
    metrics = {"it": Apply(lambda output, _: output, with_lists()["joined"])}
    assert evaluate(same, batches, metrics, **options).metrics["it"].tolist() == list(range(40))
