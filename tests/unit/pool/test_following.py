"""Epoch after epoch, a pool gives what a plain loop over the user's own metrics would."""

import pytest
import torch
import torchmetrics as tm
from helpers import Total, numbered

import evalkit
from evalkit import AsyncEvaluator, BackgroundError
from evalkit.metrics import Mean


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, values):
        return values * self.weight


class PlainLoop:
    def __init__(self, metrics):
        self.metrics = metrics

    def reset(self):
        for metric in self.metrics.values():
            metric.reset()

    def update(self, *args):
        with torch.no_grad():
            for metric in self.metrics.values():
                metric.update(*args)

    def compute(self):
        return {name: metric.compute() for name, metric in self.metrics.items()}

    def peek(self):
        pass


class Scaled(Total):
    scale = 1

    def compute(self):
        return self.total * self.scale


@pytest.mark.parametrize("built", [False, True])
def test_a_change_counts_without_a_reset(strategy, built):
    loss, merged, ordered = Loss(), Scaled(), Scaled()
    ordered.merge = None
    metrics = {"loss": Mean(loss), "merged": merged, "ordered": ordered}
    with AsyncEvaluator((lambda: metrics) if built else metrics, strategy=strategy) as pool:
        for weight, expected in ((2, [2, 2, 2]), (4, [3, 8, 8])):
            loss.weight.data.fill_(weight)
            pool.update(torch.ones(2))
            merged.scale = ordered.scale = weight
            assert list(pool.compute().values()) == expected


def test_batches_that_the_user_gives_their_own_object_are_not_counted(strategy):
    metrics = {"merged": Total(), "theirs": tm.SumMetric(), "ordered": Total()}
    metrics["ordered"].merge = None
    own = PlainLoop(metrics)
    with AsyncEvaluator(metrics, strategy=strategy, workers=3) as pool:
        for _ in range(2):
            own.reset()
            pool.reset()
            for value, _ in numbered(4):
                own.update(value + 1)
                pool.update(value + 1)
                assert str(pool.compute()) == str(own.compute())


class Best(Total):
    best = 0

    def compute(self):
        self.best = max(self.best, self.total)
        return self.best


def test_a_metric_remembers_from_one_evaluate_to_the_next(strategy):
    def through_evaluate(batches):
        options = {"strategy": strategy, "workers": 2, "truth": lambda _: None}
        return evalkit.evaluate(abs, [(it,) for it in batches], metrics, **options).metrics

    metrics = {"merged": Best(), "ordered": Best()}
    metrics["ordered"].merge = None
    assert through_evaluate([4, 5]) == through_evaluate([1, 2]) == {"merged": 9, "ordered": 9}
    metrics["merged"].best, metrics["ordered"] = 5, Best()
    assert through_evaluate([1, 2]) == {"merged": 5, "ordered": 3}


def test_evaluate_keeps_a_library_metrics_history():
    metrics = {"m": tm.MinMaxMetric(tm.MeanAbsoluteError())}
    first, second, third = ([(torch.tensor([it]), torch.zeros(1))] for it in (0.75, 0.5, 1.0))
    assert evalkit.compare_strategies(abs, third, metrics, strategies="thread").table.agrees.all()
    evalkit.evaluate(abs, first, metrics)
    assert evalkit.evaluate(abs, second, metrics).metrics["m"]["max"] == 0.75
    assert evalkit.evaluate(abs, third, metrics, intervals=True).metrics["m"]["min"] == 0.5
    assert evalkit.evaluate(abs, second, metrics).metrics["m"]["max"] == 1.0


def test_a_metrics_refusal_is_an_input_error_under_any_strategy(strategy):
    batches = [(torch.tensor([0, 1]), torch.tensor([-1, 1]))]
    with pytest.raises(evalkit.InputError, match="-1") as caught:
        evalkit.evaluate(abs, batches, {"m": evalkit.metrics.Classification(2)}, strategy=strategy)
    assert isinstance(caught.value, BackgroundError)
