import contextlib

import pytest
import torch
from helpers import Ordered, Total, numbered

import evalkit
from evalkit import AsyncEvaluator, InputError, UnavailableError
from evalkit.batches import transfer
from evalkit.metrics import Apply, Dice, Mean, PerBatch


def test_templates_are_left_alone_and_their_past_is_not_counted(strategy):
    used = Total()
    used.update(100)
    assert evalkit.evaluate(abs, numbered(4), {"m": used}, strategy=strategy).metrics == {"m": 6}
    assert used.total == 100


def test_no_batches_is_an_error(strategy):
    with pytest.raises(InputError, match="no batches"):
        evalkit.evaluate(abs, [], {"m": Total()}, strategy=strategy)


def test_index_gives_the_order():
    with AsyncEvaluator({"m": PerBatch(int)}) as pool:
        for index in (2, 0, 1):
            pool.update(index * 10, index=index)
        assert pool.compute() == {"m": [0, 10, 20]}
        with pytest.raises(InputError, match="given twice"):
            pool.update(0, index=1)
    with AsyncEvaluator({"m": Ordered()}) as pool, pytest.raises(InputError, match="in order"):
        pool.update(0, index=1)
        pool.update(0, index=0)


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        ({"m": Total()}, {"strategy": "threads"}, "one of serial, thread, process, gpu"),
        ({"m": Total()}, {"workers": 0}, "workers must be a whole number"),
        ({"m": Total()}, {"workers": True}, "workers must be a whole number"),
        ({"m": Total()}, {"max_bytes": 2.5}, "max_bytes must be"),
        ({"m": Total()}, {"distributed": True}, "needs a process group"),
        ({"m": Total}, {}, r"Pass an instance: Total\("),
        ({"m": len}, {}, r"'m'.*no update.*PerBatch"),
        (Total(), {}, "must be a dict"),
        ({}, {}, "at least one metric"),
    ],
)
def test_bad_arguments_say_what_is_wrong(metrics, options, message):
    with pytest.raises(InputError, match=message):
        AsyncEvaluator(metrics, **options)


class TestGpuStrategyOnTheMetaDevice:
    """Any operation that needs a value on the host raises there."""

    @pytest.fixture
    def pool(self, monkeypatch):
        monkeypatch.setattr(transfer, "accelerator", lambda: torch.device("meta"))
        with contextlib.ExitStack() as stack:
            yield lambda **metrics: stack.enter_context(AsyncEvaluator(metrics, strategy="gpu"))

    def test_it_is_never_imitated(self, monkeypatch):
        monkeypatch.setattr(transfer, "accelerator", lambda: None)
        with pytest.raises(UnavailableError, match="needs an accelerator"):
            AsyncEvaluator({"m": Total()}, strategy="gpu")

    def test_targets_and_metrics_follow_the_outputs_without_a_sync(self, pool):
        loss = Mean(torch.nn.CrossEntropyLoss(weight=torch.ones(3)))
        evaluator = pool(dice=Dice(3), loss=loss, where=Apply(lambda o, t: t, Ordered()))
        evaluator.update(torch.ones(2, 3, 8, 8, device="meta"), torch.ones(2, 8, 8).long())
        metrics = evaluator._pool.backend._scorer.metrics
        assert metrics["where"]._inner.seen[0].is_meta and metrics["loss"]._inner.weight.is_meta
        assert loss._inner.weight.is_cpu

    def test_outputs_on_the_cpu_are_refused(self, pool):
        with pytest.raises(UnavailableError, match="these are on the CPU"):
            pool(m=Total()).update(torch.ones(1))

    def test_a_metric_is_refused_only_if_it_works_on_the_cpu(self, pool, monkeypatch):
        monkeypatch.setattr(transfer, "move_array", lambda it, to: torch.zeros_like(it, device=to))
        with pytest.raises(UnavailableError, match=r"'scipy' cannot run on meta"):
            pool(scipy=PerBatch(lambda x: x.numpy())).update(torch.ones(1, device="meta"))
        with pytest.raises(evalkit.BackgroundError, match=r"'broken' failed.*IndexError"):
            pool(broken=PerBatch(lambda x: x[5])).update(torch.ones(1, device="meta"))
