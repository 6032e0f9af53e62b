"""Whether the profiler names the best fix in public codebases, and what it costs there.

It needs the `corpus` extra. `python benchmarks/corpus.py timm_resnet` prints one case's report.

- Each case has its plausible fixes, which a model chose, and which are timed twice. The first
  finding is right if its fix is within a tenth of the best of them, and is in bold otherwise. Other
  fixes may be better still.
- A stated gain is set against the case's own fix of that kind, which may use another batch size.
  advice.py runs each fix exactly as it is printed.
- Shares are compared with plain timers around the loader, the model and the metric. Timed and
  profiled runs take turns for 5 s each, and the profiler's own time is left out.
- The cases in codebases/kept_aside.py were not used to design the advice. At first sight, 3 of the
  5 got the best fix first, and 1 of their 3 options was named. The figures are not of a first
  sight, and that of Ultralytics is from a run of its own.
"""

import contextlib
import functools
import inspect
import multiprocessing
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from codebases import fields, images, kept_aside, others, text
from common import Ratio, race, report

import evalkit


def cases_in(module):
    own = (it for it in vars(module).values() if inspect.getmodule(it) is module)
    return [it for it in own if inspect.isfunction(it) and "Case" in it.__code__.co_names]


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
    *cases_in(fields),
]
KEPT_ASIDE = cases_in(kept_aside)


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


def profiled(run, trials=False):
    with evalkit.profiling(trials=trials) as profile:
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


def gain_errors(profile, gains):
    """For each measured finding whose fix the case has: the share that it said would be saved,
    against the share that is."""
    measured = (it for it in profile.findings if it.basis == "measured" and it.kind in gains)
    return {
        it.kind: 100 * (it.seconds / profile.wall / max(1 - 1 / gains[it.kind], 0.01) - 1)
        for it in measured
    }


def measure(build):
    case = built(build)
    variants = {"plain": case.run, "profiled": lambda: profiled(case.run)}
    times = race({**variants, **case.fixes}, repeats=2)
    gains = {kind: times["plain"] / times[kind] for kind in case.fixes}
    profile = profiled(case.run, trials=True)
    first = next((it.kind for it in profile.findings), "none")
    # Fixes within a tenth of the best one are too close to rank on a shared machine.
    best = [it for it, gain in gains.items() if gain > max(1.1, 0.9 * max(gains.values()))]
    options = [(it, case.options[it]) for it in best if it in case.options]
    named = [it.option for it in profile.findings for kind, name in options
             if it.kind == kind and name in (it.option or "")]  # fmt: skip
    errors = gain_errors(profile, gains)
    figures = {
        "right": first in (best or ["none"]),
        "named": bool(named) if options else None,
        "errors": list(errors.values()),
        "useless": [it.kind for it in profile.findings if gains.get(it.kind, 2) < 1.03],
        "unaccounted": 100 * profile.seconds.get("unaccounted", 0) / profile.wall,
        "error": share_error(case),
        "slowdown": times["profiled"] / times["plain"],
    }
    details = [
        "fixes tried: " + (", ".join(f"{it} {gain:.1f}x" for it, gain in gains.items()) or "none"),
        *([f"option `{named[0]}`" if named else "**option not named**"] if options else []),
        *(f"stated gain of {kind} {error:+.0f}%" for kind, error in errors.items()),
        *(f"**{kind} does not help**" for kind in figures["useless"]),
        f"share error {figures['error']:.1f} points",
    ]
    shown = first if figures["right"] else f"**{first}**"
    report(f"First finding: {build.__name__}", shown, detail="; ".join(details))
    return figures


def share_of(name, outcomes, least):
    detail = f"{sum(outcomes)} of {len(outcomes)}"
    report(name, 100 * statistics.mean(outcomes), "%", least=least, detail=detail)


def main():
    # A process for each, since some of these libraries cannot be imported together.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = list(pool.map(measure, CASES + KEPT_ASIDE))
    of = {key: [it[key] for it in results] for key in results[0]}
    share_of("The first finding is the best fix", of["right"], least=80)
    share_of("The best fix's option is named", [it for it in of["named"] if it is not None], 70)
    share_of(
        "A measured gain is within 25%", [abs(e) <= 25 for it in of["errors"] for e in it], 100
    )
    report("Findings whose fix does not help", sum(map(len, of["useless"])), "", most=0)
    report("Largest `unaccounted`", max(of["unaccounted"]), "%", most=5)
    report("Largest error of a phase's share", max(of["error"]), " points", most=5)
    spread = f"from {min(of['slowdown']):.2f}x to {max(of['slowdown']):.2f}x"
    report("Median slow-down", Ratio(of["slowdown"]), most=1.05, detail=spread)


if __name__ == "__main__":
    for build in CASES + KEPT_ASIDE:
        if build.__name__ in sys.argv[1:]:
            print(profiled(built(build).run, trials=True))
    if not sys.argv[1:]:
        main()
