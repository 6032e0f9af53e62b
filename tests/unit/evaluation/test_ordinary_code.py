"""One model with two callers."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from evalkit import InputError, evaluate
from evalkit.metrics import PerBatch

INPUTS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
OUTPUTS = {"outputs": PerBatch(lambda output, _: output, torch.cat)}


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2))


def held_at(event, reached):
    """Batches that stop after the first, until `event`."""
    yield INPUTS, 0
    reached.set()
    assert event.wait(60)
    yield INPUTS, 0


@pytest.mark.parametrize("first_ends_first", [True, False])
@pytest.mark.parametrize("second", ["same", "part", "larger"])
def test_two_calls_may_overlap_on_one_model(second, first_ends_first):
    model = network()
    other = {"same": model, "part": model[:3], "larger": nn.Sequential(model, nn.Dropout())}[second]
    before, copies = copy.deepcopy(model.state_dict()), [copy.deepcopy(it) for it in (model, other)]
    calls = []
    with ThreadPoolExecutor(2) as threads:
        for subject in (model, other):
            go, reached = threading.Event(), threading.Event()
            calls.append((go, threads.submit(evaluate, subject, held_at(go, reached), OUTPUTS)))
            assert reached.wait(60)
        for go, call in calls if first_ends_first else calls[::-1]:
            go.set()
            call.result()
    for (_, call), twin in zip(calls, copies, strict=True):
        assert torch.equal(call.result().metrics["outputs"], twin.eval()(INPUTS).repeat(2, 1))
    assert all(module.training for module in (*model.modules(), *other.modules()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_call_on_a_thread_leaves_the_main_threads_random_numbers_alone():
    def draw():
        return torch.rand(()).item(), random.random()

    torch.manual_seed(0), random.seed(0)
    expected = [draw(), draw()]
    torch.manual_seed(0), random.seed(0)
    go, reached = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(evaluate, abs, held_at(go, reached), OUTPUTS)
        assert reached.wait(60)
        first = draw()
        go.set()
        call.result()
    assert [first, draw()] == expected


@pytest.mark.parametrize("predict", [None, lambda model, batch: model(batch[0])])
def test_a_model_that_is_put_in_train_mode_meanwhile_is_refused(predict):
    def batches():
        yield INPUTS, 0
        model.train()
        yield INPUTS, 0

    with pytest.raises(InputError, match="deepcopy"):
        evaluate(model := network(), batches(), OUTPUTS, predict=predict)
    evaluate(model, [(INPUTS, 0)] * 2, OUTPUTS, predict=lambda it, batch: it.train()(batch[0]))
