"""Whether the profiler names the best fix in public codebases, and what it costs there.

It needs the `corpus` extra. `python benchmarks/corpus.py timm_resnet` prints one case's report.
"""

import contextlib
import functools
import multiprocessing
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from codebases import images, others, text
from common import Ratio, race, report

import evalkit

CASES = [
    text.trainer_tagging,
    text.trainer_generation,
    text.sentence_transformers_retrieval,
    images.timm_resnet,
    images.timm_resnet_tuned,
    images.torchvision_detector,
    images.monai_sliding_window,
    images.ignite_slow_transform,
    images.torchmetrics_mean_ap,
    images.lightning_classifier,
    others.skorch_classifier,
    others.torch_geometric_graphs,
    others.pykeen_ranking,
]


@contextlib.contextmanager
def plain_timers(timers):
    """Seconds by phase, from a clock around each outermost call."""
    spent, running = Counter(), []

    def timing(phase, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            running.append(time.perf_counter())
            try:
                return function(*args, **kwargs)
            finally:
                began = running.pop()
                spent[phase] += 0 if running else time.perf_counter() - began

        return call

    with contextlib.ExitStack() as stack:
        for phase, targets in timers.items():
            for owner, name in targets:
                timer = timing(phase, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, timer))
        yield spent


def profiled(run):
    with evalkit.profiling() as profile:
        run()
    return profile


def share_error(case):
    """In points, over 5 s of runs each. The timers run without the profiler, whose own time they
    would count."""
    timed, seen = Counter(), Counter()
    while timed["all"] < 5:
        with plain_timers(case.timers) as spent:
            began = time.perf_counter()
            case.run()
            timed.update(spent, all=time.perf_counter() - began)
        profile = profiled(case.run)
        seen.update(profile.seconds, all=profile.wall - profile.seconds.get("profiler", 0))
    return max(100 * abs(seen[it] / seen["all"] - timed[it] / timed["all"]) for it in case.timers)


def built(build):
    random.seed(0), torch.manual_seed(0)
    case = build()
    case.run()
    return case


def measure(build):
    case, profiles = built(build), []
    variants = {"plain": case.run, "profiled": lambda: profiles.append(profiled(case.run))}
    times = race({**variants, **case.fixes}, repeats=5)
    gains = {kind: times["plain"] / times[kind] for kind in case.fixes}
    profile = profiles[-1]
    first = next((it.kind for it in profile.findings), "none")
    # Fixes within a tenth of the best one are too close to rank on a shared machine.
    best = [it for it, gain in gains.items() if gain > max(1.1, 0.9 * max(gains.values()))]
    figures = {
        "right": first in (best or ["none"]),
        "unaccounted": 100 * profile.seconds.get("unaccounted", 0) / profile.wall,
        "error": share_error(case),
        "slowdown": times["profiled"] / times["plain"],
    }
    tried = ", ".join(f"{kind} {gain:.1f}x" for kind, gain in gains.items()) or "none"
    report(
        f"First finding: {build.__name__}",
        first if figures["right"] else f"**{first}**",
        detail=f"fixes tried: {tried}; share error {figures['error']:.1f} points",
    )
    return figures


def main():
    # A process for each, since some of these libraries cannot be imported together.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = list(pool.map(measure, CASES))
    of = {key: [it[key] for it in results] for key in results[0]}
    report("The first finding is the best fix", 100 * statistics.mean(of["right"]), "%", least=90)
    report("Largest `unaccounted`", max(of["unaccounted"]), "%", most=5)
    report("Largest error of a phase's share", max(of["error"]), " points", most=5)
    spread = f"from {min(of['slowdown']):.2f}x to {max(of['slowdown']):.2f}x"
    report("Median slow-down", Ratio(of["slowdown"]), most=1.05, detail=spread)


if __name__ == "__main__":
    for build in CASES:
        if build.__name__ in sys.argv[1:]:
            case = built(build)
            print(profiled(case.run), f"\nShare error: {share_error(case):.1f} points\n")
    if not sys.argv[1:]:
        main()
