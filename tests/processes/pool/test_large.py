"""Large batches are shrunk before they are copied, and large tensors are sent once."""

import psutil
import pytest
import torch
import torchmetrics
from helpers import STRATEGIES

import evalkit
from evalkit import AsyncEvaluator, evaluate
from evalkit.metrics import Apply
from evalkit.metrics.adapters import adapt
from evalkit.metrics.contract import can_merge


def same(inputs):
    return inputs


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
