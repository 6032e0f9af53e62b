"""`strategy="auto"` moves the metrics in the middle of an epoch, and loses nothing."""

import os
import threading

import pytest
import torch
from helpers import Ordered, Total, numbered

import evalkit
from evalkit import AsyncEvaluator, BackgroundError, evaluate
from evalkit.diagnosis.overlap import Work
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.strategies import choosing
from evalkit.report.profile import record_of
from evalkit.timing.record import Costs
from evalkit.workshop.stand_ins import SlowMetric


class Places(Ordered):
    def update(self, output, target=None):
        self.seen.append((os.getpid(), threading.get_ident()))

    def compute(self):
        return [it == self.here for it in self.seen]


def places():
    metric = Places()
    metric.here = os.getpid(), threading.get_ident()
    return metric


def test_evaluate_remembers_the_choice_and_the_profile_says_why(choose):
    choose("thread")
    model = torch.nn.Identity()
    first, second = (evaluate(model, numbered(50), {"m": places()}, strategy="auto") for _ in "12")
    assert first.metrics["m"][0] and not any(second.metrics["m"])
    assert "'auto' chose 'thread': the test says so." in " ".join(repr(second).split())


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


def test_a_cheap_metric_stays_serial(clock):
    def model(inputs):
        clock.pass_(0.3)
        return inputs

    metrics = {"m": Total(lambda _: clock.pass_(0.001))}
    result = evaluate(model, numbered(8), metrics, strategy="auto")
    scoring = record_of(result.profile).scoring
    assert (scoring.strategy, result.metrics["m"]) == ("serial", 28)
    assert "workers would not win enough" in scoring.reason


def test_its_own_watching_is_not_taken_for_the_loops_time(clock, monkeypatch):
    def slow_to_end(meter, target, done):
        done.wait()
        clock.pass_(0.3)

    def ranked(meter, *_):
        measured.append(meter.scoring.wall + meter.caller.wall)
        return [("serial", "the test says so")]

    measured = []
    monkeypatch.setattr(choosing.Meter, "watch_gil", slow_to_end)
    monkeypatch.setattr(choosing, "ranked", ranked)
    evaluate(abs, numbered(5), {"m": Total(lambda _: clock.pass_(0.02))}, strategy="auto")
    assert measured == [pytest.approx(0.04)]


def test_python_metrics_get_no_thread_beside_a_loop_that_computes(monkeypatch):
    monkeypatch.setattr(choosing, "costs_here", lambda _: Costs(first_start=60))
    monkeypatch.setattr(choosing, "usable_cores", lambda: 4)
    meter = choosing.Meter()
    meter.add(caller=Work(0.07, 0.07), scoring=Work(0.06, 0.06))
    metrics = MetricSet.of({"m": SlowMetric(0)})
    assert [name for name, _ in choosing.ranked(meter, metrics, None, 100, 50)] == ["serial"]


def test_it_is_compared_only_when_asked_for():
    job = abs, numbered(3), {"m": Total()}
    table = evalkit.compare_strategies(*job, strategies=["auto"], repeats=1).table
    assert table.agrees.to_dict() == {"serial": True, "auto": True}


class Unpicklable(Total):
    def __init__(self, lock):
        super().__init__(lambda _: lock.locked())


def test_a_metric_that_cannot_go_to_a_process_goes_to_the_next_best(choose):
    choose("process", "thread")
    result = evaluate(len, numbered(50), {"m": Unpicklable(threading.Lock())}, strategy="auto")
    scoring = record_of(result.profile).scoring
    assert (result.metrics["m"], scoring.strategy) == (50, "thread")
    assert "'process' failed" in scoring.reason
