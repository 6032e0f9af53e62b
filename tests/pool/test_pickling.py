"""Everyday code that is awkward to copy or to send to another process."""

import functools
import sqlite3

import pytest
import torch
from helpers import STRATEGIES, Total, numbered
from torch.nn.utils import parametrizations, rnn

import evalkit
from evalkit.metrics import PerBatch

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Closes:
    def __init__(self, make_add):
        self.values = []
        self.add = make_add(self)

    def reset(self):
        self.values.clear()

    def update(self, output, target):
        self.add(int(output))

    def compute(self):
        return sum(self.values)


def through_another_closure(metric):
    append = metric.values.append

    def inner(value):
        append(value)

    return lambda value: inner(value)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "make_add",
    [
        lambda metric: lambda value: metric.values.append(value),
        lambda metric: lambda value, values=metric.values: values.append(value),
        lambda metric: functools.partial(metric.values.insert, 0),
        through_another_closure,
    ],
)
def test_a_closure_over_a_metric_follows_its_copy(strategy, make_add):
    template = Closes(make_add)
    assert evalkit.evaluate(abs, numbered(4), {"m": template}, strategy=strategy).metrics == {
        "m": 6
    }
    assert template.values == []


def test_a_metric_that_opens_a_connection_is_not_counted_twice():
    class Logs(Total):
        def update(self, output):
            self.database = sqlite3.connect(":memory:", check_same_thread=False)
            super().update(output)

    with evalkit.AsyncEvaluator({"m": Logs()}, workers=2) as pool:
        for number in range(200):
            pool.update(number)
        assert pool.compute() == pool.compute() == {"m": 19_900}


def test_caches_and_torchs_own_modules_can_be_sent():
    @functools.cache
    def factorial(number):
        return number * factorial(number - 1) if number else 1

    class Table:
        @functools.cached_property
        def base(self):
            return factorial(5) + torch.backends.cudnn.benchmark

    metrics = {"m": PerBatch(lambda *_: Table().base)}
    assert evalkit.evaluate(abs, numbered(1), metrics, strategy="process").metrics == {"m": [120]}


@pytest.mark.parametrize("wrap", [torch.jit.script, parametrizations.weight_norm])
def test_scripted_and_parametrised_models_reach_the_ranks_under_autocast(wrap):
    model, batches = wrap(torch.nn.Linear(4, 4)), [(torch.ones(1, 4), 0)] * 2
    metrics = {"m": PerBatch(lambda output, _: (output.dtype, output.tolist()))}
    with torch.autocast("cpu", torch.bfloat16):
        here = evalkit.evaluate(model, batches, metrics).metrics
        assert evalkit.evaluate(model, batches, metrics, devices=["cpu"] * 2).metrics == here
    assert here["m"][0][0] == torch.bfloat16


def test_precision_switches_reach_a_child():
    def switches(_):
        backends = torch.backends
        return (
            torch.get_float32_matmul_precision(),
            backends.cudnn.allow_tf32,
            backends.cudnn.enabled,
        )

    def change_and_launch(rank):  # in a rank, so that this process keeps its own
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.enabled = False
        return evalkit.launch(switches, devices="cpu")

    assert evalkit.launch(change_and_launch, devices="cpu") == [[("high", False, False)]]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    (moved,) = evalkit.prefetch([rnn.pack_sequence([torch.ones(2, 1)])], device="meta")
    assert moved.data.is_meta and moved.batch_sizes.tolist() == [1, 1]
