"""`python -m evalkit.workshop`: is this machine ready for the lessons, and if not, what to do."""

import importlib.metadata
import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from evalkit.base.errors import EvalkitError, UnavailableError
from evalkit.base.system.machine import usable_cores
from evalkit.base.versions import check_versions
from evalkit.batches.arena import Arena
from evalkit.batches.packing import pack
from evalkit.distributed.launcher import launch
from evalkit.evaluation.evaluate import evaluate
from evalkit.workshop.stand_ins import SlowLoader, SlowMetric

_PACKAGES = (
    *("jupyterlab", "matplotlib", "pandas", "line_profiler", "nilearn", "scikit-learn"),
    "turkish-treebanks",
)


class Outcome(NamedTuple):
    found: str
    advice: str = ""
    broken: bool = False


def versions() -> Outcome:
    found = f"Python {platform.python_version()}, torch {torch.__version__}"
    try:
        check_versions("torch")
    except UnavailableError as error:
        return Outcome(found, str(error), broken=True)
    return Outcome(found)


def packages() -> Outcome:
    missing = [name for name in _PACKAGES if not list(importlib.metadata.distributions(name=name))]
    if missing:
        fix = 'In your clone of evalkit, run: pip install ".[notebooks]"'
        return Outcome(f"missing {', '.join(missing)}", fix, broken=True)
    return Outcome(f"all {len(_PACKAGES)} are installed")


def cores() -> Outcome:
    advice = "Workers cannot win on one core. Give the container or the job two (docker --cpus 2)."
    return Outcome(f"{usable_cores()} usable", advice if usable_cores() < 2 else "")


def gpu() -> Outcome:
    if torch.cuda.is_available():
        return Outcome(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    return Outcome(
        "none", "Every lesson runs without. If you have one, install torch's CUDA build."
    )


def shared_memory() -> Outcome:
    try:
        arena = Arena(65 << 20)
        try:
            arena.put(pack((torch.zeros(16 << 20),)))
        finally:
            arena.close()
    except OSError as error:
        return Outcome(
            str(error), "Process workers will be slower. Free some memory, or raise its limit."
        )
    return Outcome("64 MiB written")


def workers() -> Outcome:
    total = evaluate(abs, SlowLoader(4), {"sum": SlowMetric(0)}, strategy="process").metrics["sum"]
    ranks = launch(lambda rank: rank.index, devices=["cpu"] * 2)
    if (total, ranks) != (6, [0, 1]):
        return Outcome(f"wrong answers: {total} and {ranks}", "Reinstall evalkit.", broken=True)
    return Outcome("a process pool and two ranks answered")


CHECKS: list[Callable[[], Outcome]] = [versions, packages, cores, gpu, shared_memory, workers]


def main() -> int:
    ready = True
    for check in CHECKS:
        try:
            outcome = check()
        except (EvalkitError, OSError, RuntimeError) as error:
            advice = (
                "Allow loopback connections in the firewall, or set EVALKIT_START_METHOD=spawn."
            )
            outcome = Outcome(str(error).partition("\n")[0], advice, broken=True)
        mark = "FIX" if outcome.broken else "note" if outcome.advice else "ok"
        print(f"{mark:5}{check.__name__.replace('_', ' '):15}{outcome.found}")
        if outcome.advice:
            print(f"{'':20}{outcome.advice}")
        ready &= not outcome.broken
    print("Ready." if ready else "Not ready: mend the lines marked FIX, and run this again.")
    return int(not ready)


if __name__ == "__main__":
    sys.exit(main())
