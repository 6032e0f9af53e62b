"""The three-way merge of a metric: the user's changes, and what its copy remembers."""

import collections
import dataclasses
import functools
import pickle
import random
import threading
import types

import numpy as np
import pytest
import torch
import torchmetrics

from evalkit.batches.cloning import clone
from evalkit.batches.fingerprints import checksum
from evalkit.pool.history import changes, outline, with_history


@dataclasses.dataclass(slots=True)
class Slots:
    ours: object = 0
    theirs: object = 0


def carried_over(taken, used, newer):
    return with_history(newer, changes(outline(taken), used))


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def itself(self):
        return self


HOLDERS = {
    "object": (lambda: Plain(ours=0, theirs=0), lambda it: it),
    "namespace": (lambda: types.SimpleNamespace(ours=0, theirs=0), lambda it: it),
    "slots": (Slots, lambda it: it),
    "list": (lambda: [Slots()], lambda it: it[0]),
    "tuple": (lambda: (1, Slots()), lambda it: it[1]),
    "dict": (lambda: {("a", 1): Slots()}, lambda it: it["a", 1]),
    "method": (lambda: Plain(ours=0, theirs=0).itself, lambda it: it()),
    "partial": (lambda: functools.partial(max, [Slots()]), lambda it: it()),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_both_sides_changes_hold_in_any_holder(name):
    make, inside = HOLDERS[name]
    user = Plain(holder=make())
    user.circle = user
    taken, used = clone(user), clone(user)
    inside(used.holder).ours = 1
    inside(user.holder).theirs = 2
    merged = carried_over(taken, used, clone(user))
    assert (inside(merged.holder).ours, inside(merged.holder).theirs) == (1, 2)
    assert merged.circle is merged and inside(user.holder).ours == 0


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (torch.zeros(100_000), lambda it: it.data[77_777].fill_(1)),
        (torch.eye(3).to_sparse(), lambda it: it.mul_(2)),
        (np.zeros((3, 2)).T, lambda it: it.fill(1)),
        (np.array([None, 1]), lambda it: it.fill(2)),
        ([float("nan")], lambda it: it.append(1)),
        ({1, "a"}, lambda it: it.add(2)),
        ({"a": 1}, lambda it: it.clear()),
        ({Plain(): 1}, lambda it: it.update({Plain(): 2})),
        (collections.deque([1], 2), lambda it: it.append(2)),
        (collections.Counter(), lambda it: it.update("ab")),
        (bytearray(2), lambda it: it.append(1)),
        (random.Random(0), lambda it: it.random()),
        (np.random.default_rng(0), lambda it: it.random()),
        (torch.Generator(), lambda it: it.manual_seed(1)),
        (torch.nn.Linear(2, 2), lambda it: it.bias.data.add_(1)),
    ],
)
@pytest.mark.parametrize("side", ["user", "copy"])
def test_a_change_to_any_kind_of_value_holds(value, change, side):
    user = Plain(value=clone(value), lock=threading.Lock())
    used = clone(user)
    taken = outline(used)
    assert changes(taken, clone(used)) == []
    changed = user if side == "user" else used
    change(changed.value)
    expected = outline(changed)
    history = pickle.loads(pickle.dumps(changes(taken, used)))
    assert outline(with_history(clone(user), history)) == expected != taken


def test_the_user_has_the_last_word():
    taken, used = Plain(best=0.0), Plain(best=0.9, seen=[1], other=1)
    merged = carried_over(taken, used, Plain(best=0.5, other=2))
    assert vars(merged) == {"best": 0.5, "seen": [1], "other": 2}


def test_a_torchmetrics_wrapper_keeps_its_extremes_under_a_new_threshold():
    user = torchmetrics.MinMaxMetric(torchmetrics.classification.BinaryAccuracy())
    taken, used = clone(user), clone(user)
    batch = torch.tensor([0.6, 0.6]), torch.tensor([1, 1])
    used.update(*batch)
    used.compute()
    user._base_metric.threshold = 0.7
    merged = carried_over(taken, used, clone(user))
    merged.reset()
    merged.update(*batch)
    assert {k: float(v) for k, v in merged.compute().items()} == {"raw": 0, "max": 1, "min": 0}


def test_a_checksum_goes_by_values_and_not_by_layout():
    values = torch.arange(12.0).reshape(3, 4)
    assert checksum(values.T) == checksum(torch.nn.Parameter(values.T.contiguous()))
    assert checksum(values) != checksum(-values)
