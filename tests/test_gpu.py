"""Everything that needs a real CUDA device. `make gpu` runs these."""

import pytest
import torch
import torchmetrics
from helpers import BACKGROUND, BIG, Ordered

import evalkit
from evalkit import AsyncEvaluator, timed
from evalkit.experiments.agreement import worst_difference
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

pytestmark = pytest.mark.gpu


def long_kernel():
    torch.cuda._sleep(200_000_000)  # cycles: about a tenth of a second


def built_ins():
    return {
        "classes": Classification(3, ignore_index=2, top_k=(2,)),
        "dice": Dice(3),
        "surface": SurfaceDistance(3, spacing=(1, 2, 0.5)),
        "ranking": Apply(
            lambda o, t: (o[:, 1], t == 1), {"roc": AUROC(), "ap": AveragePrecision()}
        ),
        "mean": Mean(lambda output, _: output.double().mean()),
    }


def volumes():
    torch.manual_seed(0)
    return [(torch.randn(2, 3, 20, 24, 28), torch.randint(3, (2, 20, 24, 28))) for _ in range(3)]


def test_kernel_time_goes_to_predict_and_the_read_shows_as_waiting():
    values = torch.ones(4, device="cuda")
    with evalkit.profiling() as profile:
        for _ in range(3):
            timed.predict(long_kernel)()
            timed.accumulate(values.cpu)()
    on_device = profile.spans().query("lane == 'cuda:0' and phase == 'predict'").seconds.sum()
    assert on_device > 10 * profile.seconds["predict"]
    assert profile.seconds["wait"] > 0.8 * on_device > profile.seconds["accumulate"]


def test_built_ins_never_sync_and_give_the_cpus_scores():
    batches = [(output.cuda(), target) for output, target in volumes()]
    with AsyncEvaluator(built_ins(), strategy="gpu") as pool:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in batches:
                pool.update(*batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        scores = pool.compute()
    expected = evalkit.evaluate(torch.clone, volumes(), built_ins()).metrics
    assert worst_difference(expected, scores, {}).size < 1e-9


@pytest.mark.parametrize("deterministic", [False, True])
def test_torchs_global_settings_leave_the_scores_alone(deterministic):
    batches = volumes()
    expected = evalkit.evaluate(torch.clone, batches, built_ins()).metrics
    torch.use_deterministic_algorithms(deterministic)
    try:
        with torch.device("cuda"):
            result = evalkit.evaluate(torch.Tensor.cuda, batches, built_ins(), strategy="gpu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert worst_difference(expected, result.metrics, {}).size < 1e-9


@pytest.mark.parametrize("strategy", [*BACKGROUND, "gpu"])
def test_a_buffer_that_later_kernels_overwrite_is_scored_as_it_was(strategy):
    buffer = torch.zeros(BIG, device="cuda")
    with AsyncEvaluator({"m": Ordered()}, strategy=strategy) as pool:
        long_kernel()
        for value in range(10):
            pool.update(buffer.fill_(value))
        assert pool.compute() == {"m": list(range(10))}


def test_prefetched_batches_are_complete_when_they_are_used():
    source = ({"x": torch.full((2**22,), float(number))} for number in range(20))
    means = []
    for batch in evalkit.prefetch(source, device="cuda"):
        torch.cuda._sleep(10_000_000)  # its memory must not be reused while this is queued
        means.append(batch["x"].mean())
    assert [mean.item() for mean in means] == list(range(20))


def test_library_metrics_run_on_the_device_and_numpy_ones_are_skipped():
    model, batches = torch.nn.Conv3d(3, 3, 1).cuda(), volumes()
    theirs = {"m": torchmetrics.classification.MulticlassAccuracy(3)}
    assert evalkit.compare_strategies(model, batches, theirs, repeats=1).table.agrees.all()
    numpy = {"m": PerBatch(lambda output, _: output.numpy().max())}
    table = evalkit.compare_strategies(model, batches, numpy, strategies=["gpu"], repeats=1).table
    assert table.note["gpu"].startswith("skipped")


@pytest.mark.parametrize("devices", ["all", ["cuda:0"] * 3])
@pytest.mark.parametrize("strategy", ["gpu", "process"])
def test_ranks_start_after_the_caller_has_used_cuda(devices, strategy):
    model = torch.nn.PReLU().cuda()
    metrics = {**built_ins(), "order": Apply(lambda _, target: target.sum(), Ordered())}
    expected = evalkit.evaluate(model, volumes(), metrics).metrics
    result = evalkit.evaluate(
        model, volumes(), metrics, strategy=strategy, workers=1, devices=devices
    )
    assert worst_difference(expected, result.metrics, {}).size < 1e-9


def test_a_collective_on_each_ranks_own_device():
    def job(rank):
        torch.distributed.all_reduce(value := torch.ones(1, device=rank.device))
        return value

    count = torch.cuda.device_count()
    assert [value.item() for value in evalkit.launch(job)] == [count] * count
