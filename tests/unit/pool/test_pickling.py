"""Everyday code that is awkward to copy or to send to another process."""

import functools
import sqlite3

import pytest
import torch
from helpers import Total, numbered
from torch.nn.utils import rnn

import evalkit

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


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    (moved,) = evalkit.prefetch([rnn.pack_sequence([torch.ones(2, 1)])], device="meta")
    assert moved.data.is_meta and moved.batch_sizes.tolist() == [1, 1]
