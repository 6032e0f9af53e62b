"""`strategy="auto"` moves the metrics in the middle of an epoch, and loses nothing."""

import pytest
import torchmetrics
from helpers import Ordered, Total, numbered
from unit.pool.test_auto_strategy import places

from evalkit import AsyncEvaluator, evaluate
from evalkit.base.system import gil
from evalkit.pool.strategies import choosing
from evalkit.pool.strategies.serial import Serial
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
    ("holds_the_gil", "first_start", "chosen"),
    [(False, 0, "thread"), (True, 0, "process"), (True, 60, "thread")],
)
def test_what_it_chooses(holds_the_gil, first_start, chosen, clock, monkeypatch):
    def model(inputs):  # it waits, as for a GPU
        clock.pass_(0.01)
        return inputs

    def submit(self, batch, submit=Serial.submit):
        clock.pass_(0.03), computed.append(0.03)
        submit(self, batch)

    computed = []
    monkeypatch.setattr(Serial, "submit", submit)
    monkeypatch.setattr(gil, "is_held_by", lambda *_: holds_the_gil)
    monkeypatch.setattr(choosing, "process_time", lambda: sum(computed))
    monkeypatch.setattr(choosing, "costs_here", lambda _: Costs(first_start=first_start))
    monkeypatch.setattr(choosing, "usable_cores", lambda: 4)
    result = evaluate(model, numbered(40), {"m": Total()}, strategy="auto")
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
