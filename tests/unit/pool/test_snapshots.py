import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import BIG, Ordered, Total

from evalkit import AsyncEvaluator
from evalkit.batches.counting import count_samples
from evalkit.batches.packing import pack
from evalkit.metrics import PerBatch
from evalkit.workers import pickling


def echoed(strategy, *values):
    with AsyncEvaluator({"echo": PerBatch(lambda value: value)}, strategy=strategy) as pool:
        for value in values:
            pool.update(value)
        return pool.compute()["echo"]


@pytest.mark.parametrize("make", [torch.zeros, np.zeros, lambda size: [0] * size])
def test_a_refilled_buffer_is_scored_as_it_was(strategy, make, gate):
    buffer = make(BIG)
    metric = Ordered(gate if strategy != "serial" else None)
    with AsyncEvaluator({"kept": metric}, strategy=strategy) as pool:
        for value in range(10):
            buffer[0] = value
            pool.update(buffer)
        gate.open()
        assert np.mean(pool.compute()["kept"]) == 4.5
    assert buffer[0] == 9 and not (torch.is_tensor(buffer) and buffer.is_shared())
    assert metric.seen == []


def test_a_metric_that_alters_its_input_harms_no_one(strategy):
    metrics = {"vandal": Total(lambda x: x.zero_()), "next": Total(), "kept": Ordered()}
    tensor = torch.ones(BIG)
    with AsyncEvaluator(metrics, strategy=strategy, workers=2) as pool, torch.inference_mode():
        for _ in range(5):
            pool.update(tensor)
        assert pool.compute() == {"vandal": 0, "next": 5, "kept": [1] * 5}
    assert tensor.all()


def test_odd_tensors_arrive_with_their_values(strategy):
    base = torch.randn(600, 600)
    tensors = [
        *(base[3, :5], base[::7, ::3], base.T, base.bfloat16(), base > 0, base[0, 0], base[:0]),
        *(base[:1].expand(9, 600), torch.complex(base, base).conj(), base[:9].to_sparse()),
        base.view(6, 6, 100, 100).to(memory_format=torch.channels_last),
    ]
    for sent, got in zip(tensors, echoed(strategy, *tensors), strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)


def test_no_graph_or_big_storage_is_kept(strategy):
    huge = torch.ones(10**7, requires_grad=True) * 2
    storage = weakref.ref(huge.untyped_storage())
    assert len(pickling.dumps(huge[:4])) < 1000 > pack((huge[:4],)).nbytes
    (got,) = echoed(strategy, huge[:4])
    del huge
    gc.collect()
    assert storage() is None and got.grad_fn is None and got.untyped_storage().nbytes() == 16


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_modes_give_the_same_value_everywhere(background, mode):
    class Product:
        def reset(self):
            self.total = torch.zeros(())

        def update(self, matrix):
            product = matrix @ matrix
            self.total += product.sum()
            self.dtype = product.dtype

        def compute(self):
            return self.total.item(), self.dtype

    def run(background):
        with mode(), AsyncEvaluator({"m": Product()}, strategy=background) as pool:
            pool.update(torch.full((8, 8), 1.001))
            return pool.compute()["m"]

    with mode():
        inline = torch.full((8, 8), 1.001) @ torch.full((8, 8), 1.001)
        assert run(background) == run("serial") == (inline.sum().item(), inline.dtype)


@pytest.mark.parametrize(
    ("args", "samples"),
    [
        ((torch.ones(4, 3), np.ones(4)), 4),
        (({"loss": torch.tensor(1.0), "logits": torch.ones(4, 3)}, ["a"] * 4), 4),
        (([{"boxes": torch.ones(7, 4)}] * 2, [{}] * 2), 2),
        ((torch.ones(9, 4), torch.ones(4)), None),
        (("a sentence", 3.0), None),
    ],
)
def test_samples_are_counted_only_where_that_is_clear(args, samples):
    assert count_samples(*args) == samples
