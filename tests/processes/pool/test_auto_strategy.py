"""`strategy="auto"` moves the metrics in the middle of an epoch, and loses nothing."""

import pytest
import torchmetrics
from helpers import Ordered, Total, numbered
from unit.pool.test_auto_strategy import places

from evalkit import AsyncEvaluator, evaluate
from evalkit.pool.strategies import choosing
from evalkit.report.profile import record_of
from evalkit.timing.record import Costs
from evalkit.workshop.stand_ins import SleepingModel, SlowMetric


@pytest.mark.parametrize("strategy", ["thread", "process"])
def test_state_moves_with_the_metrics_and_the_choice_outlasts_the_epoch(strategy, choose):
    choose(strategy)
    metrics = {"total": Total(), "order": Ordered(), "here": places()}
    metrics["library"] = torchmetrics.MeanSquaredError()
    seen = []
    with AsyncEvaluator(metrics, strategy="auto", on_batch=lambda at, _: seen.append(at)) as pool:
        for epoch in range(2):
            for output, target in numbered(50):
                pool.update(output, target + 2)
                pool.peek()
            scores = pool.compute()
            assert (scores["total"], scores["order"]) == (1225, list(range(50)))
            assert scores["library"] == 4 and pool.peek().samples == 50
            assert (scores["here"][0], scores["here"][-1]) == (epoch == 0, False)
            pool.reset()
    assert seen == [*range(50)] * 2


@pytest.mark.parametrize(
    ("metric", "first_start", "chosen"),
    [
        (SlowMetric(0.02, "native"), 0, "thread"),
        (SlowMetric(0.03, "python"), 0, "process"),
        (SlowMetric(0.03, "python"), 60, "thread"),
    ],
)
def test_what_it_chooses(metric, first_start, chosen, monkeypatch):
    monkeypatch.setattr(choosing, "costs_here", lambda _: Costs(first_start=first_start))
    monkeypatch.setattr(choosing, "usable_cores", lambda: 4)
    result = evaluate(SleepingModel(0.01), numbered(40), {"m": metric}, strategy="auto")
    assert (record_of(result.profile).scoring.strategy, result.metrics["m"]) == (chosen, 780)


def test_on_ranks():
    class SlowAndOrdered(Ordered):
        def update(self, output, target):
            SleepingModel(0.01)(super().update(output))

    metrics = {"total": SlowMetric(0.01), "order": SlowAndOrdered()}
    options = {"strategy": "auto", "devices": ["cpu"] * 2}
    result = evaluate(SleepingModel(0.01), numbered(61), metrics, **options)
    assert result.metrics == {"total": 1830, "order": list(range(61))}
    assert "worker" in " ".join(result.profile.spans().lane.unique())
