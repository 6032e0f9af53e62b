"""evalkit beside the pools that people build by hand, and what a pool holds over time.

The model sleeps for 0.8 of the metric's time for a batch. All pools are warm, with a worker for
each core. The floor is the longer of the model's time and one worker's share of the metric's.
Memory is the proportional set size of this process and its children.
"""

import difflib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import loky
import psutil
import torch
from common import listed, race, report

import evalkit
from evalkit.base.system.machine import usable_cores
from evalkit.metrics import PerBatch
from evalkit.workers.threads import one_torch_thread
from evalkit.workshop.stand_ins import SleepingModel, SlowMetric

BATCHES, WORKERS = 40, usable_cores()


def torch_heavy(output, target):
    return float(torch.cdist(output, target).sort(1).values[:, 0].sum())


def pure_python(output, target):
    return difflib.SequenceMatcher(None, output.tolist(), target.tolist(), autojunk=False).ratio()


def hausdorff(output, target):
    from monai.metrics import compute_hausdorff_distance

    return float(compute_hausdorff_distance(output, target, include_background=True))


def ball(radius, shift=0):
    grid = torch.stack(torch.meshgrid(*[torch.arange(64.0) - 32 - shift] * 3, indexing="ij"))
    return (grid.norm(dim=0) < radius)[None, None].float()


def on_one_thread(function, batch, times=1):
    with one_torch_thread():
        for _ in range(times):
            function(*batch)


def against_peers(name, function, batch, metric):
    """The peers get one torch thread for each worker too, and are as warm as evalkit's pools."""
    from ignite.engine import Engine, Events

    alone = race({"": lambda: on_one_thread(function, batch)})[""]
    model, batches = SleepingModel(0.8 * alone), [batch] * BATCHES
    one_thread = {"initializer": torch.set_num_threads, "initargs": (1,)}

    def recipe():
        engine, pending = Engine(lambda _, b: (model(b[0]).clone(), b[1].clone())), []
        engine.on(Events.ITERATION_COMPLETED)(
            lambda e: pending.append(pool.apply_async(function, e.state.output))
        )
        engine.run(batches)
        return [result.get() for result in pending]

    def submitting(executor):
        futures = [executor.submit(function, model(x).clone(), y.clone()) for x, y in batches]
        return [future.result() for future in futures]

    with (
        torch.multiprocessing.get_context("spawn").Pool(WORKERS, **one_thread) as pool,
        ThreadPoolExecutor(WORKERS, **one_thread) as threads,
        loky.ProcessPoolExecutor(WORKERS, **one_thread) as processes,
        evalkit.AsyncEvaluator({"m": metric}, strategy="thread") as our_threads,
        evalkit.AsyncEvaluator({"m": metric}, strategy="process") as our_processes,
    ):
        peers = {
            "ignite + torch Pool": recipe,
            "ThreadPoolExecutor": lambda: submitting(threads),
            "loky": lambda: submitting(processes),
        }
        ours = {
            "thread": lambda: evalkit.evaluate(model, batches, our_threads),
            "process": lambda: evalkit.evaluate(model, batches, our_processes),
        }
        floors = {
            "floor (the model)": lambda: ([model(0) for _ in batches], time.sleep(alone)),
            "floor (a worker's share)": lambda: on_one_thread(function, batch, BATCHES // WORKERS),
        }
        times = race({**ours, **peers, **floors}, 7)
    best = min(times[strategy] for strategy in ours)
    report(
        f"{name}: best strategy to the best peer",
        best / min(times[p] for p in peers),
        most=1.03,
        detail=listed(times),
    )
    floor = max(times[name] for name in floors)
    report(f"{name}: over the floor", 100 * (best / floor - 1), "%", most=10)


def warm_start(name, metric, batch):
    def seconds():
        profile = evalkit.evaluate(torch.clone, [batch], {"m": metric}, strategy="process").profile
        return profile.stages["before"]

    first = seconds()
    report(
        f"Workers ready on the second run: {name}",
        seconds(),
        " s",
        most=0.3,
        detail=f"first run {first:.1f} s",
    )


def held():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(p.memory_full_info().pss for p in processes) / 1e6


def over_time(strategy):
    batch, usage = (torch.ones(2_500_000), torch.ones(1)), []
    with evalkit.AsyncEvaluator(
        {"m": SlowMetric(0)}, strategy=strategy, max_bytes=50_000_000
    ) as pool:
        for epoch in range(200):
            evalkit.evaluate(abs, [(torch.ones(250_000), torch.ones(1))] * 5, pool)
            if epoch in (19, 199):
                usage.append((held(), psutil.Process().num_fds(), threading.active_count()))
    memory, descriptors, threads = (last - first for first, last in zip(*usage, strict=True))
    report(
        f"Memory growth from epoch 20 to 200: {strategy}",
        memory,
        " MB",
        most=10,
        detail=f"descriptors {descriptors:+}, threads {threads:+}",
    )
    with evalkit.AsyncEvaluator(
        {"m": SlowMetric(0.05)}, strategy=strategy, max_bytes=200_000_000
    ) as pool:
        before = peak = held()
        for step in range(120):
            pool.update(*batch)
            peak = max(peak, held()) if step > 60 and step % 10 == 0 else peak
    report(
        f"Peak memory, 10 MB batches, `max_bytes` 200 MB: {strategy}",
        peak - before,
        " MB",
        most=200 + 10 * WORKERS,
    )


if __name__ == "__main__":
    for strategy in ("process", "thread"):
        over_time(strategy)

    import monai.metrics
    import torchmetrics

    torch.manual_seed(0)
    masks = ball(24), ball(22, 2)
    theirs = monai.metrics.HausdorffDistanceMetric(include_background=True)
    warm_start("torchmetrics", torchmetrics.MeanSquaredError(), masks)
    warm_start("MONAI", theirs, masks)
    against_peers(
        "torch-heavy",
        torch_heavy,
        (torch.randn(700, 64), torch.randn(700, 64)),
        PerBatch(torch_heavy),
    )
    against_peers(
        "pure Python",
        pure_python,
        (torch.randint(30, (900,)), torch.randint(30, (900,))),
        PerBatch(pure_python),
    )
    against_peers("MONAI Hausdorff", hausdorff, masks, theirs)
