"""How every benchmark times things, and the form of its figures."""

import importlib
import json
import random
import statistics
import subprocess
import sys
import time
import warnings

from evalkit.base.text import seconds

warnings.simplefilter("ignore")


class Peer:
    """A library that is imported on first use, so that only its own rows need it."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return getattr(importlib.import_module(self._module), name)


def race(variants, repeats=7, after=lambda: None):
    """Median seconds by name. After a warm-up, the variants take turns in one process.

    The order is shuffled, so that none always finds the caches that another has warmed.
    """
    times, shuffler = {name: [] for name in variants}, random.Random(0)
    for _ in range(repeats + 1):
        for name in shuffler.sample(list(variants), len(variants)):
            began = time.perf_counter()
            variants[name]()
            after()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(runs[1:]) for name, runs in times.items()}


def listed(times, per=1):
    def shown(value):
        return f"{value * 1e6:.2f} us" if value < 1e-4 else seconds(value)

    return ", ".join(f"{name} {shown(value / per)}" for name, value in times.items())


def report(what, value, unit="x", *, least=None, most=None, detail=""):
    """Print one row for run.py to collect."""
    target, met = "", ""
    if least is not None or most is not None:
        target = f"at least {least:g}{unit}" if most is None else f"at most {most:g}{unit}"
        met = "yes" if (value >= least if most is None else value <= most) else "**no**"
    measured = (
        value
        if isinstance(value, str)
        else f"{value:.3g}{unit}"
        if abs(value) < 1000
        else f"{value:,.0f}{unit}"
    )
    print("FIGURE", json.dumps([what, measured, target, met, detail]), flush=True)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout
