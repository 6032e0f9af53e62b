"""What profiling unedited code costs, and how true its shares are.

A profiled run of the tagger is set against the mean of the plain runs on either side of it. Its
shares are set against those of the same loop with `timed` phases. The hour is simulated, by
sampling flat out until there are as many samples.
"""

import cProfile
import statistics
import time
import tracemalloc

import psutil
import pyinstrument
import torch
from common import listed, race, report
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit import timed
from evalkit.base.system import gil
from evalkit.recording.instruments import sampler
from evalkit.report.profile import record_of
from evalkit.workloads import tagger


def overhead(job):
    """Each profiler against the mean of the plain runs on either side of it."""

    def seconds(profiler):
        began = time.perf_counter()
        with profiler():
            tagger.validate(job)
        return time.perf_counter() - began

    def slowdown(profiler, repeats):
        plain = torch.no_grad
        times = [seconds(which) for which in [plain, *[profiler, plain] * repeats]]
        return statistics.median(
            2 * times[n] / (times[n - 1] + times[n + 1]) for n in range(1, len(times), 2)
        )

    others = {"pyinstrument": pyinstrument.Profiler, "cProfile": cProfile.Profile}
    peers = ", ".join(f"{name} {slowdown(profiler, 3):.2f}x" for name, profiler in others.items())
    report(
        "The tagger's time under `profiling()`",
        slowdown(evalkit.profiling, 21),
        most=1.05,
        detail=peers,
    )


@torch.no_grad()
def with_timers(job):
    model = job.model
    with timed.scorer_init:
        scorers = [tagger.Scorer(task, job.train_file, job.train_size) for task in model.tags]
    for batch in timed.batches(job.loader()):
        with timed.predict:
            model.loss(model(batch["pieces"]), batch["numbers"]).item()
            predicted = model.predict(batch["pieces"])
        with timed.accumulate:
            for scorer in scorers:
                scorer.update(predicted, batch["sentences"])


def shares(job):
    runs = {True: [], False: []}
    for auto in [True, False] * 5:
        with evalkit.profiling(auto=auto) as profile:
            (tagger.validate if auto else with_timers)(job)
        runs[auto].append({phase: 100 * s / profile.wall for phase, s in profile.seconds.items()})
    auto, explicit = (
        {p: statistics.median(run[p] for run in runs[flag]) for p in runs[False][0]}
        for flag in runs
    )
    detail = ", ".join(
        f"{p} {auto[p]:.0f}% against {share:.0f}%" for p, share in explicit.items() if share > 1
    )
    report(
        "Largest gap to explicit timers' shares",
        max(abs(auto[p] - explicit[p]) for p in explicit),
        " points",
        most=5,
        detail=detail,
    )


def tiny_batches():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))

    @torch.no_grad()
    def validate(batches=10_000):
        data = TensorDataset(torch.ones(2 * batches, 16), torch.ones(2 * batches))
        return sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(data, 2))

    def profiled(batches=10_000):
        with evalkit.profiling() as profile:
            validate(batches)
        return profile

    times = race({"plain": validate, "profiled": profiled}, repeats=11)
    slowdown = times["profiled"] / times["plain"]
    report("10,000 tiny batches under `profiling()`", slowdown, most=1.15, detail=listed(times))

    def reporting(record):
        return lambda: str(evalkit.Profile(record))

    reports = {f"{n:,}": reporting(record_of(profiled(n))) for n in (10_000, 100_000)}
    times, peaks = race(reports, repeats=5), []
    for show in reports.values():
        tracemalloc.start()
        show()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    growth = times["100,000"] / times["10,000"]
    report("A report's time at 10 times the batches", growth, most=10, detail=listed(times))
    report("A report's memory at 10 times the batches", peaks[1] / peaks[0], most=10)


def an_hour():
    """Simulated: the sampler runs flat out until it has taken an hour's 360,000 samples."""
    model, inputs, memory, ticks = torch.nn.Linear(4, 4), torch.ones(4), [], [0]
    original = sampler.Sampler._tick

    def tick(self, *args):
        ticks[0] += 1
        original(self, *args)

    sampler.Sampler._tick, sampler.INTERVAL_NS, gil.NAP = tick, 1000, 0
    with evalkit.profiling() as profile, torch.no_grad():
        for quarter in range(1, 5):
            while ticks[0] < quarter * 90_000:
                model(inputs)
            memory.append(psutil.Process().memory_info().rss / 1e6)
    calls = profile.summary().calls["predict"]
    report(
        "Memory growth in the second half of an hour's samples (simulated)",
        memory[3] - memory[1],
        " MB",
        detail=f"{calls:,} model calls; spans are folded past about 40 MB in a lane",
    )


if __name__ == "__main__":
    job = tagger.load().sized(train=700, dev=400)
    tagger.validate(job)
    overhead(job)
    shares(job)
    tiny_batches()
    an_hour()
