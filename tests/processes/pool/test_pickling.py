"""Everyday code that is awkward to copy or to send to another process."""

import functools

import pytest
import torch
from helpers import numbered
from torch.nn.utils import parametrizations

import evalkit
from evalkit.metrics import PerBatch

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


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
