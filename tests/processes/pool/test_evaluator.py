import threading

import numpy as np
import pytest
import torch
from helpers import BACKGROUND, STRATEGIES, Ordered, Total, eventually, numbered
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import evalkit
from evalkit import AsyncEvaluator
from evalkit.metrics import AUROC, Apply, Classification, Mean, PerBatch
from evalkit.pool.evaluator import pool_of


class Smoothed:
    """Depends on the order and on the batches' boundaries, and its compute destroys it."""

    def reset(self):
        self.value = 0.0

    def update(self, output, target):
        self.value = 0.5 * self.value + float(output[:, 0].mean())

    def compute(self):
        value, self.value = self.value, None
        return value


def scores_of(output, target):
    return output[:, 0], target == 0


METRICS = {
    "accuracy": (Classification(3), lambda o, t, _: sk.accuracy_score(t, o.argmax(1))),
    "mean": (Mean(lambda o, t: o.sum(1)), lambda o, t, _: o.sum(1).mean()),
    "auroc": (Apply(scores_of, AUROC()), lambda o, t, _: sk.roc_auc_score(t == 0, o[:, 0])),
    "sizes": (PerBatch(lambda o, t: len(t)), lambda o, t, parts: [len(part) for part in parts]),
    "smoothed": (
        Smoothed(),
        lambda o, t, parts: sum(p[:, 0].mean() / 2**n for n, p in enumerate(parts[::-1])),
    ),
}


@settings(max_examples=60)
@given(
    names=st.sets(st.sampled_from(sorted(METRICS)), min_size=1),
    strategy=st.sampled_from(STRATEGIES),
    workers=st.integers(1, 3),
    steps=st.lists(
        st.tuples(st.integers(2, 9), st.sampled_from(["", "peek", "compute"])),
        min_size=1,
        max_size=12,
    ),
    max_bytes=st.sampled_from([1, 4000, 2**29]),
)
def test_the_score_is_the_references(names, strategy, workers, steps, max_bytes):
    rng = np.random.default_rng(len(steps))
    outputs = [rng.normal(size=(size, 3)) for size, _ in steps]
    targets = [np.arange(size) % 3 for size, _ in steps]
    metrics = {name: METRICS[name][0] for name in sorted(names)}
    with AsyncEvaluator(metrics, strategy=strategy, workers=workers, max_bytes=max_bytes) as pool:
        for output, target, (_, then) in zip(outputs, targets, steps, strict=True):
            pool.update(torch.from_numpy(output), target)
            if then:
                getattr(pool, then)()
        first, second = pool.compute(), pool.compute()
        assert (pool.peek().batches, pool.peek().samples) == (len(steps), sum(map(len, targets)))
    for name in names:
        expected = METRICS[name][1](np.concatenate(outputs), np.concatenate(targets), outputs)
        for scores in (first, second):
            got = scores[name]["accuracy"] if name == "accuracy" else scores[name]
            assert got == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_peek_never_waits_and_its_counts_match_its_scores(strategy, gate):
    metrics = {"sum": Total(), "seen": Ordered(gate)}
    with AsyncEvaluator(metrics, strategy=strategy, workers=2) as pool:
        pool.update(torch.ones(2))
        assert gate.reached() and pool.peek().metrics == {}
        gate.open()
        for _ in range(200):
            pool.update(torch.ones(2))
            now = pool.peek()
            assert now.metrics.get("sum", 0) == len(now.metrics.get("seen", [])) == now.batches
        assert eventually(lambda: pool.peek().samples == 402)
        pool.reset()
        assert (pool.peek().metrics, pool.peek().batches) == ({}, 0)


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_values_come_in_batch_order_on_the_calling_thread(strategy, gate):
    def first_finishes_last(output, target):
        (gate.wait if output == 0 else gate.open if output == 9 else int)()
        return int(output) * 2

    calls = []
    metrics = {"double": PerBatch(first_finishes_last), "quiet": Ordered()}

    def note(index, values):
        calls.append((index, values, threading.current_thread()))

    with AsyncEvaluator(metrics, strategy=strategy, workers=2, on_batch=note) as pool:
        pool.update(*numbered(1)[0])
        assert gate.reached()
        for batch in numbered(10)[1:]:
            pool.update(*batch)
        assert eventually(lambda: pool.peek() and len(calls) == 10)  # before the epoch's end
    assert calls == [(n, {"double": 2 * n}, threading.current_thread()) for n in range(10)]


def test_the_method_that_macos_and_windows_use(monkeypatch):
    monkeypatch.setenv("EVALKIT_START_METHOD", "spawn")
    metrics = {"sum": Total(), "seen": Ordered()}
    result = evalkit.evaluate(abs, numbered(5), metrics, strategy="process", workers=1)
    assert result.metrics == {"sum": 10, "seen": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_tiny_batches_reach_every_worker_without_a_further_call(strategy):
    seen, metrics = [], {"sum": Total(), "first": Ordered(), "second": Ordered()}
    options = {"workers": 3, "on_batch": lambda index, _: seen.append(index)}
    with AsyncEvaluator(metrics, strategy=strategy, **options) as evaluator:
        pool = pool_of(evaluator)
        for index in range(30):
            evaluator.update(torch.tensor([index]))
            assert eventually(lambda: pool.backend.poll() or len(seen) > index, 5)  # noqa: B023
