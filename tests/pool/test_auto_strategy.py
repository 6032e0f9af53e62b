"""`strategy="auto"` moves the metrics in the middle of an epoch, and loses nothing."""

import os
import threading
import time

import pytest
import torch
import torchmetrics
from helpers import Ordered, Total, numbered

import evalkit
from evalkit import AsyncEvaluator, BackgroundError, evaluate
from evalkit.diagnosis.overlap import Work
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.strategies import choosing
from evalkit.report.profile import record_of
from evalkit.timing.record import Costs
from evalkit.workshop.stand_ins import SleepingModel, SlowMetric


@pytest.fixture
def choose(monkeypatch):
    def choose(*names):
        ranking = [(name, "the test says so") for name in (*names, "serial")]
        monkeypatch.setattr(choosing, "ranked", lambda *_: ranking)

    return choose


class Places(Ordered):
    def update(self, output, target=None):
        self.seen.append((os.getpid(), threading.get_ident()))

    def compute(self):
        return [it == self.here for it in self.seen]


def places():
    metric = Places()
    metric.here = os.getpid(), threading.get_ident()
    return metric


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


def test_evaluate_remembers_the_choice_and_the_profile_says_why(choose):
    choose("thread")
    model = torch.nn.Identity()
    first, second = (evaluate(model, numbered(50), {"m": places()}, strategy="auto") for _ in "12")
    assert first.metrics["m"][0] and not any(second.metrics["m"])
    assert "'auto' chose 'thread': the test says so." in " ".join(repr(second).split())


class Unpicklable(Total):
    def __init__(self, lock):
        super().__init__(lambda _: lock.locked())


def test_a_metric_that_cannot_go_to_a_process_goes_to_the_next_best(choose):
    choose("process", "thread")
    result = evaluate(len, numbered(50), {"m": Unpicklable(threading.Lock())}, strategy="auto")
    scoring = record_of(result.profile).scoring
    assert (result.metrics["m"], scoring.strategy) == (50, "thread")
    assert "'process' failed" in scoring.reason


def test_a_metric_that_cannot_be_copied_stays_serial(choose):
    def build():
        metric = Ordered()
        metric.source = (it for it in ())
        return {"m": metric}

    choose("thread")
    assert evaluate(abs, numbered(50), build, strategy="auto").metrics["m"] == list(range(50))


def test_a_failure_after_the_move_is_raised_and_reset_mends_it(choose):
    choose("thread")
    with AsyncEvaluator({"m": Total(lambda it: 1 / (int(it) - 45))}, strategy="auto") as pool:
        with pytest.raises(BackgroundError, match="batch 45"):
            for batch in numbered(50):
                pool.update(*batch)
            pool.compute()
        pool.reset()
        pool.update(torch.tensor([3]))
        assert pool.compute() == {"m": 3}


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_cheap_metric_stays_serial():
    model = SleepingModel(0.3)  # long beside a wait for a core, which would count as the metric's
    result = evaluate(model, numbered(8), {"m": SlowMetric(0)}, strategy="auto")
    scoring = record_of(result.profile).scoring
    assert (scoring.strategy, result.metrics["m"]) == ("serial", 28)
    assert "workers would not win enough" in scoring.reason


def test_its_own_watching_is_not_taken_for_the_loops_time(monkeypatch):
    def slow_to_end(meter, target, done):
        done.wait()
        time.sleep(0.3)

    def ranked(meter, *_):
        measured.append(meter.scoring.wall + meter.caller.wall)
        return [("serial", "the test says so")]

    measured = []
    monkeypatch.setattr(choosing.Meter, "watch_gil", slow_to_end)
    monkeypatch.setattr(choosing, "ranked", ranked)
    evaluate(abs, numbered(5), {"m": SlowMetric(0.02)}, strategy="auto")
    assert measured and 0.03 <= max(measured) < 0.3


def test_a_tight_loop_is_seen_to_hold_the_gil_also_under_the_profiler():
    meter, done = choosing.Meter(), threading.Event()
    watcher = threading.Thread(target=meter.watch_gil, args=(threading.get_ident(), done))
    with evalkit.profiling():
        watcher.start()
        sum(it * it % 7 for it in range(3_000_000))
        done.set()
        watcher.join()
    assert meter.gil > 0.9


def test_python_metrics_get_no_thread_beside_a_loop_that_computes(monkeypatch):
    monkeypatch.setattr(choosing, "costs_here", lambda _: Costs(first_start=60))
    monkeypatch.setattr(choosing, "usable_cores", lambda: 4)
    meter = choosing.Meter()
    meter.add(caller=Work(0.07, 0.07), scoring=Work(0.06, 0.06))
    metrics = MetricSet.of({"m": SlowMetric(0)})
    assert [name for name, _ in choosing.ranked(meter, metrics, None, 100, 50)] == ["serial"]


@pytest.mark.slow
def test_on_ranks():
    class SlowAndOrdered(Ordered):
        def update(self, output, target):
            SleepingModel(0.01)(super().update(output))

    metrics = {"total": SlowMetric(0.01), "order": SlowAndOrdered()}
    options = {"strategy": "auto", "devices": ["cpu"] * 2}
    result = evaluate(SleepingModel(0.01), numbered(61), metrics, **options)
    assert result.metrics == {"total": 1830, "order": list(range(61))}
    assert "worker" in " ".join(result.profile.spans().lane.unique())


def test_it_is_compared_only_when_asked_for():
    job = abs, numbered(3), {"m": Total()}
    table = evalkit.compare_strategies(*job, strategies=["auto"], repeats=1).table
    assert table.agrees.to_dict() == {"serial": True, "auto": True}
