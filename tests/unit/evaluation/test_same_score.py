"""Options that were not asked to change a score do not, to the last bit."""

import sqlite3

import numpy as np
import pytest
import torch
from torch.utils import data

from evalkit import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")


class Running:
    """A running mean, which merging would round in another way."""

    def reset(self):
        self.count, self.mean = 0, 0.0

    def update(self, output, target):
        for value in output.sum((1, 2)).tolist():
            self.count += 1
            self.mean += (value - self.mean) / self.count

    def merge(self, other):
        self.count += other.count
        self.mean += (other.mean - self.mean) * other.count / max(self.count, 1)

    def compute(self):
        return self.mean


def test_a_metric_is_updated_once_with_each_batch_and_computed_on_the_whole_last():
    calls = []

    def note(what, value):
        calls.append((what, value))
        return value

    class Writer:
        def reset(self):
            self.seen = []

        def update(self, output, target):
            self.seen += note("update", target.tolist())

        def merge(self, other):
            self.seen += other.seen

        def compute(self):
            return float(np.mean(note("compute", self.seen))) + torch.rand(()).item()

    loader = data.DataLoader([(0.0, it) for it in range(300)], 3, shuffle=True)
    plain = evaluate(torch.clone, loader, {"it": Writer()}).metrics
    expected, calls[:] = calls[:], []
    assert evaluate(torch.clone, loader, {"it": Writer()}, intervals=True).metrics == plain
    assert [it for it in calls[:-1] if it[0] == "update"] + calls[-1:] == expected


@pytest.mark.parametrize("fault", ["cannot be copied", "cannot merge"])
def test_a_metric_that_can_have_no_interval_still_has_its_score(fault):
    class Odd(Running):
        def __init__(self):
            self.database = database if fault == "cannot be copied" else None

        def merge(self, other):
            raise NotImplementedError

    database = sqlite3.connect(":memory:")
    loader = data.DataLoader([(torch.randn(1, 1), 0) for _ in range(100)], 5)
    result = evaluate(torch.clone, loader, lambda: {"it": Odd()}, intervals=True)
    assert result.metrics == evaluate(torch.clone, loader, lambda: {"it": Odd()}).metrics
    assert np.isnan(result.intervals["it"]).all() and "cannot be copied" in result.notes[0]
    database.close()
