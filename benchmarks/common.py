"""How every benchmark times things, and the form of its figures.

Peers get their best settings: warm pools, one torch thread for each worker, and input checks off.
The machine's speed can double from one minute to the next, so compare only within a race. A target
of "at most 1.03x" means no slower, with room for that noise.
"""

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


class Ratio(float):
    """The median of the rounds' own ratios, with a bootstrap's 90% interval for it."""

    def __new__(cls, ratios):
        self, draw = super().__new__(cls, statistics.median(ratios)), random.Random(0)
        medians = [statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000)]
        low, *_, high = statistics.quantiles(medians, n=20)
        self.interval = f" ({low:.3g} to {high:.3g})" if len(ratios) > 1 else ""
        return self

    def __reduce__(self):
        return float, (float(self),)


class Seconds(float):
    """The median of some runs. Divided by another from the same race, it gives a `Ratio`."""

    def __new__(cls, runs):
        self = super().__new__(cls, statistics.median(runs))
        self.runs = runs
        return self

    def __truediv__(self, other):
        if isinstance(other, Seconds) and len(other.runs) == len(self.runs):
            return Ratio([a / b for a, b in zip(self.runs, other.runs, strict=True)])
        return float(self) / other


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
    return {name: Seconds(runs[1:]) for name, runs in times.items()}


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
    measured += getattr(value, "interval", "")
    print("FIGURE", json.dumps([what, measured, target, met, detail]), flush=True)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout
