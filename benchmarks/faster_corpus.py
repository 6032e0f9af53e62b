"""The corpus under `faster()`, beside the plain run and beside `torch.compile`.

It needs the `corpus` extra. Each run is a new block, which pays for its own checks. The compiler
is timed warm, and counts as the plain run where it fails or needs over two minutes.
Scores are compared where a case returns some, and two plain runs agree.
"""

import contextlib
import multiprocessing
import random
import signal
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from common import race, report
from corpus import CASES, KEPT_ASIDE, built

import evalkit
from evalkit.base.module_calls import Gate
from evalkit.trials.agreement import FLOAT32, worst_difference
from evalkit.trials.comparison import scores_in

SCORES = {True: "the same scores", False: "**other scores**", None: "no steady score to compare"}


class TooSlow(BaseException):
    pass


def seeded(run):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return run()


def agree(first, second):
    """None if they are not scores that can be compared."""
    with contextlib.suppress(Exception):
        scores = [scores_in("", getattr(it, "metrics", it), (), set()) for it in (first, second)]
        return worst_difference(*scores, {None: FLOAT32}).allowed
    return None


def compiling(run):
    """`run`, with each outermost model that it calls under no_grad compiled."""
    gate, compiled = Gate(), {}

    def call(module, plain, args, kwargs):
        if torch.is_grad_enabled() or next(module.parameters(), None) is None:
            return plain(*args, **kwargs)
        gate.is_open = False
        try:
            if id(module) not in compiled:
                compiled[id(module)] = torch.compile(plain)
            return compiled[id(module)](*args, **kwargs)
        finally:
            gate.is_open = True

    return gate.leading_to(call)(run)


def with_the_compiler(run):
    """Its gain once it is warm, and the seconds of its first run."""

    def stop(*_):
        raise TooSlow

    signal.signal(signal.SIGALRM, stop), signal.alarm(120)
    try:
        began, warm = time.perf_counter(), compiling(run)
        warm()
        first = time.perf_counter() - began
        signal.alarm(120)
        times = race({"plain": run, "compiled": warm}, repeats=2)
        return times["plain"] / times["compiled"], first
    except (Exception, TooSlow):
        return 1.0, None
    finally:
        signal.alarm(0)


def measure(build):
    case, outcomes, runs = built(build), [], []

    def faster():
        with evalkit.faster() as run:
            outcomes.append(seeded(case.run))
        runs.append(run)

    times = race({"plain": lambda: seeded(case.run), "faster": faster}, repeats=5)
    reference = seeded(case.run)
    is_steady = agree(reference, seeded(case.run))
    same = all(agree(reference, it) for it in outcomes) if is_steady else None
    gain, (compiled, first) = times["plain"] / times["faster"], with_the_compiler(case.run)
    peer = f"{compiled:.2f}x after a first run of {first:.0f} s" if first else "did not finish"
    detail = f"{times['plain']:.1f} s; {used_in(runs[-1])}; {SCORES[same]}; compile {peer}"
    report(build.__name__, gain, detail=detail)
    return float(gain), float(compiled), same


def used_in(run):
    table = run.table
    used = table.change[(table.status == "kept") & (table.calls > 0)]
    return ", ".join(dict.fromkeys(used)) or "no change"


def each_case(function):
    """In a process for each, since some of these libraries cannot be imported together."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return zip(*pool.map(function, CASES + KEPT_ASIDE), strict=True)


def main():
    gains, compiled, same = each_case(measure)
    ours, theirs = map(statistics.geometric_mean, (gains, compiled))
    report("Geometric mean", ours, least=1.5, detail=f"a warm `torch.compile`: {theirs:.2f}x")
    report("Against a warm `torch.compile`", ours / theirs, least=1)
    report("Worst slow-down", 1 / min(gains), most=1.05)
    report(
        "Scores that differ",
        same.count(False),
        "",
        most=0,
        detail=f"{same.count(True)} were compared",
    )


if __name__ == "__main__":
    main()
