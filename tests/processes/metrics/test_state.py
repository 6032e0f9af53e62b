"""Metrics that hold something after `reset()`, and metrics that take keywords."""

import pytest
import torch
import torchmetrics as tm
from helpers import STRATEGIES, Total, numbered
from torcheval import metrics as torcheval
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance
from torchmetrics.retrieval import RetrievalMRR
from unit.metrics.test_state import fid

from evalkit import AsyncEvaluator, BackgroundError, InputError, evaluate, launch
from evalkit.metrics import Apply, Classification, Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = torch.tensor([[-1.0], [1.0]])


class OneFeature(torch.nn.Identity):
    num_features = 1


def fake(images, _):
    return images, False


@pytest.mark.parametrize(
    "options", [*({"strategy": s, "workers": 2} for s in STRATEGIES), {"devices": ["cpu"] * 2}]
)
def test_real_statistics_that_were_loaded_beforehand_count_once(options):
    result = evaluate(torch.clone, [(IMAGES, 0)] * 6, {"fid": Apply(fake, fid())}, **options)
    assert result.metrics["fid"].item() == pytest.approx(0.1367, abs=1e-4)


@pytest.mark.parametrize("kind", [FrechetInceptionDistance, KernelInceptionDistance])
def test_ranks_that_loaded_different_real_images_are_refused(kind):
    def job(rank):
        metric = kind(OneFeature(), reset_real_features=False)
        metric.update(IMAGES * (1 + rank.index), real=True)
        metrics = {"m": Apply(fake, metric)}
        return evaluate(torch.clone, [(IMAGES, 0)] * 6, metrics, distributed=True)

    with pytest.raises(BackgroundError, match="Load all of that data on every rank"):
        launch(job, devices=["cpu"] * 2)


class Smoothed(Total):
    def reset(self):
        self.total = 100


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: Apply(max, it)])
def test_a_prior_in_your_own_metric_counts_once(wrap):
    result = evaluate(abs, numbered(4), {"m": wrap(Smoothed())}, devices=["cpu"] * 2)
    assert result.metrics == {"m": 106}


class Best:
    best = 0.0

    def reset(self):
        self.values = []

    def update(self, value):
        self.values.append(float(value))

    def compute(self):
        self.best = max(self.best, *self.values)
        return {"max": self.best, "values": self.values}


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_best_score_of_earlier_epochs_is_remembered(strategy, distributed):
    def job(rank=None):
        metrics = {"theirs": tm.MinMaxMetric(tm.MeanMetric()), "own": Best()}
        with AsyncEvaluator(metrics, strategy=strategy, distributed=distributed) as pool:
            for value in (0.75, 0.5):
                pool.reset()
                pool.update(torch.tensor(value))
                scores = pool.compute()
        return [float(scores[name]["max"]) for name in metrics]

    assert (launch(job, devices=["cpu"] * 2)[1] if distributed else job()) == [0.75, 0.75]


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_keyword_reaches_the_metrics_that_take_it(strategy, distributed):
    scores, relevant = torch.tensor([0.9, 0.1, 0.8, 0.2]), torch.tensor([1, 0, 0, 1])
    metrics = {
        "mrr": RetrievalMRR(),
        "collection": tm.MetricCollection([RetrievalMRR(), tm.classification.BinaryAccuracy()]),
        "inside": Apply(lambda output, target: (-output, target), RetrievalMRR()),
        "queries": PerBatch(lambda *_, indexes: indexes.tolist(), reduce=min),
        "mean": Mean(lambda output, _, weight: output * weight),
        "weighted": Apply(lambda output, _: output, torcheval.Sum()),
        "takes none": Classification(2, threshold=0.5),
    }

    def job(rank=None):
        with AsyncEvaluator(metrics, strategy=strategy, distributed=distributed) as pool:
            queries = torch.tensor([0, 0, 1, 1])
            pool.update(scores, relevant, indexes=queries, weight=2.0)
            queries.zero_()
            with pytest.raises(InputError, match="takes indices="):
                pool.update(scores, relevant, indices=queries)
            return pool.compute()

    got = launch(job, devices=["cpu"])[0] if distributed else job()
    assert got["mrr"] == got["collection"]["RetrievalMRR"] == 0.75
    assert got["queries"] == [0, 0, 1, 1] and got["takes none"]["accuracy"] == 0.5
    assert (got["mean"], got["weighted"].item()) == pytest.approx((1, 4))
