"""What it costs to watch for a hang.

The same loop of tiny batches is profiled with `hang_after` and without, in one process and on two
CPU ranks. No run hangs. The loop is short, so the start and the end of the watch's thread count.
"""

import threading
import time

import psutil
import torch
from common import Seconds, listed, race, report
from torch.utils.data import DataLoader

import evalkit


def validate(hang_after, with_ranks):
    model, loader = torch.nn.Linear(64, 64).eval(), DataLoader([torch.rand(8, 64)] * 3000, None)
    with evalkit.profiling(hang_after=hang_after), torch.no_grad():
        for inputs in loader:
            output = model(inputs)
            if with_ranks:
                torch.distributed.all_reduce(output)


def raced(with_ranks, repeats):
    torch.set_num_threads(1)
    ways = {"watched": 30, "only profiled": None}
    times = race({k: lambda it=it: validate(it, with_ranks) for k, it in ways.items()}, repeats)
    return {name: it.runs for name, it in times.items()}


def report_race(what, runs):
    times = {name: Seconds(it) for name, it in runs.items()}
    ratio = times["watched"] / times["only profiled"]
    report(f"`hang_after=30`, to a profile without: {what}", ratio, most=1.01, detail=listed(times))


def its_own_share(seconds=20):
    """The CPU time of the watch's thread, in a long batch that is at work. That is its busiest."""
    with evalkit.profiling(hang_after=4):
        (ours,) = (it.native_id for it in threading.enumerate() if it.name == "evalkit hang watch")
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            torch.rand(512, 512).sum()
        (times,) = (it for it in psutil.Process().threads() if it.id == ours)
    return 100 * (times.user_time + times.system_time) / seconds


if __name__ == "__main__":
    report_race("tiny batches", raced(False, 150))
    on_ranks = evalkit.launch(lambda _: raced(True, 40), devices=["cpu"] * 2)
    report_race("two ranks, with an `all_reduce` for each tiny batch", on_ranks[0])
    report("The watch's own CPU time during a long batch", its_own_share(), "%", most=1)
