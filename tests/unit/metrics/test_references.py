"""The built-ins against scikit-learn and MONAI, and the contract that they all keep."""

import copy
import pickle

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evalkit import InputError
from evalkit.metrics import (
    AUROC,
    Apply,
    AveragePrecision,
    Classification,
    Dice,
    Mean,
    PerBatch,
    SurfaceDistance,
)
from evalkit.metrics.kernels import argmax, choice, surface_torch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("workspace", [50, 2**25])
def test_the_distance_transform_is_exact_in_any_workspace(workspace, monkeypatch):
    monkeypatch.setattr(surface_torch, "WORKSPACE", workspace)
    features, spacing = np.random.default_rng(0).random((13, 9, 11)) < 0.01, (0.7, 2.0, 1.1)
    asked, surface = (torch.from_numpy(np.argwhere(it)) for it in (~features, features))
    expected = np.sort(ndimage.distance_transform_edt(~features, spacing)[~features])
    assert surface_torch.nearest(asked, surface, spacing).sort().values.numpy() == approx(
        expected, abs=1e-12
    )


class Watching(TorchDispatchMode):
    """Counts the operations, and finds the largest tensor that one of them makes."""

    operations = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        new = [it for it in tree_leaves(made) if torch.is_tensor(it) and not function.is_view]
        self.operations, self.largest = (
            self.operations + 1,
            max([self.largest, *(it.nbytes for it in new)]),
        )
        return made


def test_on_a_device_the_cost_follows_the_objects_and_temporaries_are_bounded(monkeypatch):
    monkeypatch.setattr(choice, "uses_numpy", lambda tensor: False)
    monkeypatch.setattr(surface_torch, "WORKSPACE", 2**14)
    monkeypatch.setattr(argmax, "PIECE", 2**14)
    truth = torch.zeros(1, 80, 80, 60, dtype=torch.uint8)
    truth[:, 10:20, 10:22, 10:18] = 1
    for kind in (SurfaceDistance, Dice, Classification):
        costs = []
        for classes in (2, 14):
            metric, output = kind(classes), truth.roll(2, 1)
            with Watching() as seen:
                metric.update(output, truth)
            costs.append(seen.operations)
            assert seen.largest <= truth.nbytes
        assert costs[0] == costs[1]
    scores = torch.randn(2, 3, 50, 40, 30)
    assert torch.equal(argmax.on_a_device(scores), scores.argmax(1))
    (metric := Dice(3)).update(scores, scores.argmax(1))
    assert metric.compute()["dice"] == 1


def foreground(output, target):
    return output[:, 1], target == 1


BUILT_INS = {
    "classification": lambda: Classification(3, ignore_index=2, top_k=(2,)),
    "dice": lambda: Dice(3),
    "surface": lambda: SurfaceDistance(3, spacing=(1, 2)),
    "auroc": lambda: Apply(foreground, AUROC()),
    "precision": lambda: Apply(foreground, AveragePrecision()),
    "mean": lambda: Mean(torch.nn.functional.cross_entropy),
    "per batch": lambda: PerBatch(torch.nn.functional.cross_entropy, reduce=max),
}


@pytest.mark.parametrize("name", BUILT_INS)
def test_the_contract(path, name):
    from evalkit.trials.agreement import worst_difference

    def fed(*batches):
        metric = BUILT_INS[name]()
        for batch in batches:
            metric.update(*batch)
        return metric

    def same(first, second):
        return worst_difference(first, second, {}).size < 1e-9

    torch.manual_seed(0)
    batches = [(torch.randn(size, 3, 9, 9), torch.randint(3, (size, 9, 9))) for size in (1, 4, 2)]
    originals, expected = copy.deepcopy(batches), fed(*batches).compute()
    for order in ((0, 1, 2, 3), (3, 2, 0, 1)):
        shards = [fed(batches[0]), fed(), pickle.loads(pickle.dumps(fed(*batches[1:]))), fed()]
        whole, *others = (shards[at] for at in order)
        for other in others:
            whole.merge(other)
        assert same(whole.compute(), expected) and same(whole.compute(), expected)
    assert same(shards[2].compute(), fed(*batches[1:]).compute())
    whole.reset()
    whole.update(*batches[0])
    assert same(whole.compute(), fed(batches[0]).compute()) and same(batches, originals)


@pytest.mark.parametrize("name", [it for it in BUILT_INS if it != "surface"])
def test_update_never_syncs(name):
    """On the meta device, anything that needs a value on the host raises."""
    metric, output = BUILT_INS[name](), torch.ones(2, 3, 64, 64, device="meta")
    with pytest.raises((RuntimeError, NotImplementedError)):
        output[output > 0].sum().item()
    for _ in range(2):
        metric.update(
            output.half() if name == "dice" else output, torch.ones(2, 64, 64).long().to("meta")
        )
    with pytest.raises((RuntimeError, NotImplementedError)):  # the values are first needed here
        float(metric.compute())


def test_only_like_metrics_merge():
    with pytest.raises(InputError, match="same settings"):
        Dice(3).merge(Dice(3, include_background=True))
