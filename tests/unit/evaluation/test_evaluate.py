import random

import numpy as np
import pytest
import torch
from helpers import Ordered, Total, numbered
from torch import nn

import evalkit
from evalkit import InputError, evaluate
from evalkit.metrics import PerBatch


@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_metric_is_timed_by_name_in_its_own_lane(strategy, prefetch):
    result = evaluate(
        abs,
        numbered(5),
        lambda: {"sum": Total(), "seen": Ordered()},
        strategy=strategy,
        prefetch=prefetch,
    )
    assert (result.metrics, result.samples, result.batches) == (
        {"sum": 10, "seen": [0, 1, 2, 3, 4]},
        5,
        5,
    )
    own = ["(packing)", "(hand-over)", "(copies)"]
    updates = result.profile.spans().query(f"phase == 'accumulate' and name not in {own}")
    assert updates.name.value_counts().to_dict() == {"sum": 5, "seen": 5}
    assert all((lane == "caller") == (strategy == "serial") for lane in updates.lane)
    assert sum(result.profile.seconds.values()) == pytest.approx(result.profile.wall)


@pytest.mark.parametrize("fails", [False, True])
def test_modes_and_random_state_are_restored(fails):
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(1).eval())

    def predict(model, batch):
        assert not torch.is_grad_enabled() and not any(part.training for part in model.modules())
        return [random.random(), np.random.rand(), torch.rand(1), 1 / (not fails)]

    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    def run():
        try:
            evaluate(
                model, numbered(2), {"m": Total(), "n": Total()}, predict=lambda *a: predict(*a)[-1]
            )
        except ZeroDivisionError:
            assert fails

    assert draws(run) == draws(int)
    assert [part.training for part in model.modules()] == [
        True,
        True,
        False,
    ] and torch.is_grad_enabled()


@pytest.mark.parametrize("prefetch", [0, 1])
def test_the_model_gets_a_moved_batch_and_truth_the_original(prefetch):
    result = evaluate(
        nn.Linear(1, 1, device="meta"),
        [{"x": torch.ones(1), "n": 7}],
        {"where": PerBatch(lambda *devices: devices)},
        predict=lambda model, batch: batch["x"].device.type,
        truth=lambda batch: batch["x"].device.type,
        count=lambda batch: batch["n"],
        prefetch=prefetch,
    )
    assert (result.metrics["where"], result.samples) == ([("meta", "cpu")], 7)


def test_a_pool_can_be_reused():
    with evalkit.AsyncEvaluator({"m": Total()}) as pool:
        assert [evaluate(abs, numbered(n), pool).metrics["m"] for n in (4, 3)] == [6, 3]
        with pytest.raises(InputError, match="brings its own strategy"):
            evaluate(abs, numbered(1), pool, strategy="process")


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (
            [{"label": 1, "image": 2}],
            {},
            r"model\(batch\['image'\]\),\n.*truth=lambda batch: batch\['label'\]",
        ),
        ([dict.fromkeys(["input_ids", "attention_mask", "labels"])], {}, r"\(\*\*batch\)\.logits"),
        ([{"x": 1, "y": 2}], {"predict": max}, r"example:\n +truth=lambda batch: batch\['y'\],$"),
        ([torch.ones(4, 2)], {}, "this one is a Tensor"),
        (5, {}, "must be an iterable"),
        ([], {"prefetch": -1}, "prefetch must be"),
        ([], {"truth": "label"}, "truth must be a function"),
        ([], {"presharded": True}, "needs ranks"),
        (iter([]), {"devices": ["cpu"]}, "an iterator does not allow"),
    ],
)
def test_bad_input_says_what_to_write(batches, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(abs, batches, {"m": Total()}, **options)


@pytest.mark.filterwarnings("error")
def test_a_target_is_not_picked_from_three_parts_in_silence():
    batches, metrics = [(1, "mask", "label")], {"m": PerBatch(lambda _, target: target)}
    with pytest.raises(InputError, match=r"3 parts.*truth="):
        evaluate(abs, batches, metrics)
    assert evaluate(abs, batches, metrics, truth=lambda it: it[2]).metrics == {"m": ["label"]}


def test_prefetching_from_a_source_that_refills_one_buffer():
    buffer = torch.zeros(1)
    source = ((buffer.fill_(number), 0) for number in range(10))
    assert evaluate(abs, source, {"m": Total()}, prefetch=9).metrics == {"m": 45}


def test_a_printed_result_shows_every_score_or_says_that_there_are_more():
    def printed(count):
        scores = {f"s{n}": torch.tensor([n / 2]) for n in range(count)}
        return str(evaluate(abs, numbered(1), {"m": PerBatch(max, lambda _: scores)}))

    assert printed(2).startswith("m/s0=0, m/s1=0.5 (1 sample") and "m/s7=3.5, ... (" in printed(9)


def test_each_member_of_an_apply_is_timed_under_its_own_name(strategy):
    members = {"auroc": evalkit.metrics.AUROC(), "labels": evalkit.metrics.Classification(2)}
    metrics = {"m": evalkit.metrics.Apply(lambda output, target: (output > 0, target), members)}
    batches = [(torch.tensor([-1.0, 1.0]), torch.tensor([0, 1]))] * 3
    profile = evalkit.evaluate(torch.clone, batches, metrics, strategy=strategy).profile
    calls = profile.spans().query("phase == 'accumulate'").name.value_counts()
    assert calls[["m", "m.auroc", "m.labels"]].tolist() == [3, 3, 3]
    assert profile._record.scoring.kinds["m.auroc"].endswith(".AUROC")
