"""Getting a tensor to a worker process, and how well a metric hides behind a model.

Each tensor is new, as a model's output is. The peers have one warm worker, and run both one tensor
at a time and queued. The ratio is of medians, to the fastest of them. Perfect overlap is the
sleeping model's time, plus one batch of the metric.
"""

import statistics
import time

import loky
import numpy as np
import torch
from common import listed, race, report

import evalkit
from evalkit.metrics import PerBatch
from evalkit.workshop.stand_ins import SleepingModel, SlowLoader, SlowMetric


def corners(tensor):
    return float(tensor[0] + tensor[-1])


def hand_over(megabytes, count):
    """Each tensor is new, as a model's output is, and the peers are timed in their better way."""
    size, times = int(megabytes * 250_000), {}
    target, executor = np.ones(size, np.float32), loky.get_reusable_executor(1)
    with (
        torch.multiprocessing.get_context("spawn").Pool(1) as pool,
        evalkit.AsyncEvaluator(
            {"m": PerBatch(corners, sum)}, strategy="process", workers=1, max_bytes=18 * size
        ) as ours,
    ):
        ways = {
            "evalkit": lambda tensors: ([ours.update(t) for t in tensors], ours.compute()),
            "loky": lambda tensors: [executor.submit(corners, t).result() for t in tensors],
            "torch Pool": lambda tensors: [pool.apply(corners, (t,)) for t in tensors],
            "loky, queued": lambda tensors: list(executor.map(corners, tensors)),
            "torch Pool, queued": lambda tensors: list(pool.imap(corners, tensors)),
            "floor (one copy)": lambda tensors: [np.copyto(target, t.numpy()) for t in tensors],
        }
        for name, way in list(ways.items()) * 6:
            tensors = [torch.ones(size) for _ in range(count)]
            began = time.perf_counter()
            way(tensors)
            times.setdefault(name, []).append(time.perf_counter() - began)
    times = {name: statistics.median(runs[1:]) for name, runs in times.items()}
    peer = min(seconds for name, seconds in times.items() if name.startswith(("loky", "torch")))
    report(
        f"{megabytes} MB to a process, to the best peer",
        peer / times["evalkit"],
        least=5,
        detail=listed(times, count),
    )


def overlap():
    model, batches, metrics = (
        SleepingModel(0.05),
        SlowLoader(40, megabytes=2.5),
        {"m": SlowMetric(0.06, "native")},
    )
    runs = {
        s: lambda s=s: evalkit.evaluate(model, batches, metrics, strategy=s, workers=2)
        for s in ("thread", "process")
    }
    times = race({**runs, "floor": lambda: [model(0) for _ in range(40)] + [time.sleep(0.06)]}, 3)
    for strategy in runs:
        over = 100 * (times[strategy] / times["floor"] - 1)
        report(
            f"Over perfect overlap: {strategy}, sleeping model, start-up included",
            over,
            "%",
            most=10,
            detail=listed(times),
        )


if __name__ == "__main__":
    hand_over(2.5, 60)
    hand_over(20, 20)
    overlap()
