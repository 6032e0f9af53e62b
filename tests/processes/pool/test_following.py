"""Epoch after epoch, a pool gives what a plain loop over the user's own metrics would."""

import math
import os
import random
import signal
import types

import numpy as np
import pytest
import torch
import torchmetrics as tm
from helpers import STRATEGIES, Total, eventually, is_gone, workers_alive
from unit.pool.test_following import Best, Loss, PlainLoop

import evalkit
from evalkit import AsyncEvaluator, BackgroundError
from evalkit.metrics import Apply, Mean, PerBatch
from evalkit.pool.strategies import auto, choosing, shelf
from evalkit.workers.channel import Channel


class Remembering:
    bonus = 0.0

    def __init__(self, function):
        self.function, self.threshold = function, 0.0
        self.config = types.SimpleNamespace(scale=np.float64(1), gates=[1.0])
        self.table, self.weights = np.ones(20_000), torch.ones(20_000, dtype=torch.float64)
        self.state = {"best": -math.inf, "margin": 0.0}
        self.scores, self.epochs, self.patience = [], 0, 0

    def reset(self):
        self.total = 0.0
        self.epochs += 1

    def update(self, values):
        kept = float(self.function(values[values > self.threshold]).sum())
        self.total += kept * self.config.scale * self.config.gates[0] + self.bonus
        self.total += self.table[12_345] + float(self.weights[12_345]) + len(self.scores)

    def compute(self):
        is_better = self.total > self.state["best"] + self.state["margin"]
        self.patience = 0 if is_better else self.patience + 1
        self.state["best"] = max(self.state["best"], self.total)
        self.scores.append(self.total)
        return [self.total, self.state["best"], self.epochs, self.patience, sum(self.scores)]


class Merging(Remembering):
    def merge(self, other):
        self.total += other.total


class Lifetime(Total):
    """Its `merge` adds what `reset` leaves, so several copies would repeat that."""

    ever = 0

    def update(self, values):
        self.ever += len(values)

    def merge(self, other):
        self.ever += other.ever

    def compute(self):
        return self.ever


class World:
    """Some metrics, and ways to change all that they can reach."""

    def __init__(self):
        loss, cell, scope = Loss(), 1.0, {"SHIFT": 0.0}
        shifted = eval("lambda values: values + SHIFT", scope)

        def function(values):
            return loss(shifted(values)) * cell

        def set_cell(value):
            nonlocal cell
            cell = value

        kinds = type("Ordered", (Remembering,), {}), type("Merged", (Merging,), {})
        own = [kind(function) for kind in kinds]
        accuracy = tm.classification.BinaryAccuracy()
        self.metrics = {
            "ordered": own[0],
            "merged": Apply(abs, own[1]),
            "lifetime": Lifetime(),
            "loss": Mean(loss),
            "function": PerBatch(lambda values: float(function(values).sum()), sum),
            "extremes": Apply(lambda it: (it, (it > 0.5).long()), tm.MinMaxMetric(accuracy)),
        }
        each = [
            lambda it, x: setattr(it, "threshold", x),
            lambda it, x: setattr(it.config, "scale", np.float64(x)),
            lambda it, x: it.config.gates.insert(0, x),
            lambda it, x: it.table.put(12_345, x),
            lambda it, x: it.weights.data[12_345].fill_(x),
            lambda it, x: it.state.update(margin=x),
            lambda it, x: it.state.update(best=x),
            lambda it, x: setattr(it, "function", lambda values: values * x),
            lambda it, x: setattr(type(it), "bonus", x),
        ]
        self.changes = [
            *(lambda x, it=it, change=change: change(it, x) for it in own for change in each),
            lambda x: loss.weight.data.fill_(x),
            set_cell,
            lambda x: scope.update(SHIFT=x),
            lambda x: setattr(accuracy, "threshold", x),
            lambda x: self.metrics.update(lifetime=Lifetime()),
        ]


def epochs(world, loop, seed, share=slice(None)):
    chance, numbers = random.Random(seed), []

    def change():
        for it in chance.sample(world.changes, chance.choice([0, 1, 4])):
            it(chance.random())

    for _ in range(8):
        change()
        loop.reset()
        change()
        batches = [[chance.random() for _ in range(3)] for _ in range(chance.randint(1, 6))]
        for _ in range(chance.choice([1, 1, 3])):
            for batch in batches[share]:
                loop.update(torch.tensor(batch, dtype=torch.float64))
                loop.peek()
            for value in loop.compute().values():
                numbers += np.ravel(list(value.values()) if type(value) is dict else value).tolist()
    return numbers


def plain(seed):
    return epochs(world := World(), PlainLoop(world.metrics), seed)


def pooled(seed, share=slice(None), **options):
    world = World()
    with AsyncEvaluator(world.metrics, workers=2, **options) as pool:
        return epochs(world, pool, seed, share)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_after_random_changes_every_strategy_equals_the_plain_loop(strategy, seed):
    assert pooled(seed, strategy=strategy) == pytest.approx(plain(seed))


@pytest.mark.parametrize("best", ["thread", "process"])
def test_the_history_moves_with_auto(best, monkeypatch):
    def ranked(*_):
        return [(next(choices, best), "")]

    choices = iter(["serial"])
    monkeypatch.setattr(choosing, "ranked", ranked)
    monkeypatch.setattr(auto, "_ENOUGH", 0)
    assert pooled(5, strategy="auto") == pytest.approx(plain(5))
    assert next(choices, None) is None


def test_after_random_changes_every_rank_equals_the_plain_loop():
    def job(rank):
        share = slice(rank.index, None, 2)
        return [pooled(6, share, strategy=it, distributed=True) for it in STRATEGIES]

    for results in evalkit.launch(job, devices=["cpu"] * 2):
        assert results == [pytest.approx(plain(6))] * len(STRATEGIES)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failure_loses_no_history(strategy):
    metrics = {"merged": Best(lambda it: 1 / it), "ordered": Best()}
    metrics["ordered"].merge = None
    with AsyncEvaluator(metrics, strategy=strategy, workers=2) as pool:
        pool.update(9)
        pool.compute()
        pool.reset()
        with pytest.raises(BackgroundError):
            pool.update(0)
            pool.compute()
        pool.reset()
        pool.update(3)
        assert pool.compute() == {"merged": 9, "ordered": 9}
        if strategy == "process":
            os.kill((worker := workers_alive()[0]).pid, signal.SIGKILL)
            assert eventually(lambda: is_gone(worker))
            with pytest.raises(BackgroundError, match="died"):
                pool.compute()
            pool.reset()
            pool.update(3)
            assert pool.compute() == {"merged": 9, "ordered": 9}


@pytest.mark.parametrize(
    "options",
    [
        {"intervals": True},
        {"ids": lambda batch: [int(batch[0])], "strategy": "process", "workers": 2},
        {"intervals": True, "strategy": "thread", "workers": 2},
        {"devices": ["cpu", "cpu"]},
        {"devices": ["cpu", "cpu"], "intervals": True},
    ],
)
def test_no_option_makes_a_metric_forget(options):
    def scores(values, **options):
        batches = [(torch.tensor([it]),) for it in values]
        return evalkit.evaluate(abs, batches, metrics, truth=lambda _: None, **options).metrics

    metrics = {"merged": Best(), "ordered": Best(), "inside": Apply(as_they_are, {"m": Best()})}
    metrics["ordered"].merge = None
    for values, best, given in [([1, 2], 3, {}), ([0, 1], 3, options), ([4, 5], 9, options)]:
        assert scores(values, **given) == {"merged": best, "ordered": best, "inside": {"m": best}}
    assert scores([1, 2]) == {"merged": 9, "ordered": 9, "inside": {"m": 9}}


def as_they_are(output, target):
    return output, target


def test_workers_stay_and_a_large_array_is_sent_only_when_it_has_changed(monkeypatch):
    sent, send, gap = [], Channel.send, shelf.Shelf._gap
    monkeypatch.setattr(Channel, "send", lambda it, data: sent.append(len(data)) or send(it, data))
    monkeypatch.setattr(shelf.Shelf, "_gap", lambda it, size: sent.append(size) or gap(it, size))
    metric = Merging(abs)
    metric.table, metric.weights = np.ones(2**18), torch.ones(2**19)
    with AsyncEvaluator({"m": metric}, strategy="process", workers=2) as pool:
        workers, megabytes = workers_alive(), []
        for epoch in range(8):
            sent.clear()
            metric.threshold = -epoch
            metric.weights.data[12_345] = epoch // 2 + 1
            pool.reset()
            pool.update(torch.ones(1))
            assert pool.compute()["m"][0] == 3 + epoch // 2 + epoch
            megabytes.append(sum(sent) >> 20)
        assert megabytes == [0, 0, 2, 0, 2, 0, 2, 0] and workers_alive() == workers
        assert os.fstat(pool._pool.backend._shelf._file.fileno()).st_size <= 6 << 20


class Variational(torch.nn.Module):
    penalty = None

    def forward(self, inputs):
        self.penalty = inputs.square().mean()
        return inputs

    def loss(self, output, target):
        return torch.nn.functional.mse_loss(output, target) + self.penalty


class Penalties(Total):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def update(self, output, target):
        self.total += float(self.model.penalty)


@pytest.mark.parametrize("intervals", [False, True])
@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
@pytest.mark.filterwarnings("ignore:No interval")
def test_a_metric_sees_what_each_forward_leaves_on_the_model(strategy, intervals):
    model, values = Variational(), [1.0, 2.0, 2.0, 3.0, 5.0]
    batches = [(torch.full([2], it), torch.zeros(2)) for it in values]
    metrics = {"loss": Mean(model.loss), "merged": Penalties(model), "ordered": Penalties(model)}
    metrics["ordered"].merge, squares = None, sum(it * it for it in values)
    options = {"strategy": strategy, "workers": 2, "intervals": intervals}
    for _ in range(2):
        scores = evalkit.evaluate(model, batches, metrics, **options).metrics
        assert scores == {
            "loss": pytest.approx(squares / 2.5),
            "merged": squares,
            "ordered": squares,
        }
