"""Teaching aids, so that the lessons' cells can stay short."""

import itertools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from evalkit.base.progress import Progress
from evalkit.base.system.machine import cpu_name, usable_cores
from evalkit.base.text import counted
from evalkit.base.torch_private import spin_on_gpu
from evalkit.report.pictures import plots
from evalkit.report.pictures.palette import colour
from evalkit.trials.comparison import compare_strategies
from evalkit.workshop.stand_ins import SleepingModel, SlowLoader, SlowMetric

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRATEGY_COLOURS = {"serial": "#D4D4D4", "thread": "#9CCFF0", "process": "#F2C866"}


def hardware() -> None:
    """Print what the figures below were measured on."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{cpu_name()}, {counted(usable_cores(), 'core')}, {gpu}, torch {torch.__version__}")


def error_bars(counts: Any, sizes: Sequence[int]) -> "Axes":
    """Accuracy's 95% interval for dev sets of these sizes, resampling rows of (right, total)."""
    rng, ax = np.random.default_rng(0), plots.axes(None, 3.0, 7.0)
    for at, size in enumerate(sizes):
        sums = np.asarray(counts)[rng.integers(len(counts), size=(1000, size))].sum(1)
        low, middle, high = np.percentile(100 * sums[:, 0] / sums[:, 1], [2.5, 50, 97.5])
        errors = [[middle - low], [high - middle]]
        ax.errorbar(at, middle, errors, fmt="o", capsize=4, color=colour("predict"))
        ax.annotate(
            f"±{(high - low) / 2:.1f}",
            (at, middle),
            (8, 0),
            textcoords="offset points",
            va="center",
        )
    ax.set_xticks(range(len(sizes)), map(str, sizes))
    ax.set(xlabel="sentences in the dev set", ylabel="accuracy (%)", xlim=(-0.5, len(sizes) - 0.3))
    ax.set_title("The 95% interval of the score", loc="left")
    return ax


def padding(lengths: Sequence[int], batch_size: int, pad_to: int) -> "Axes":
    """The words and the padding that a model reads, under three ways of padding."""
    ax, count = plots.axes(None, 2.8, 8.0), len(lengths)
    orders = {f"to {pad_to}": lengths, "to the longest": lengths, "sorted": sorted(lengths)[::-1]}
    for place, order in enumerate(orders.values()):
        longest = [max(order[at - at % batch_size :][:batch_size]) for at in range(count)]
        edges = np.linspace(place - 0.45, place + 0.45, count + 1)
        ax.stairs(longest if place else [pad_to] * count, edges, fill=True, color="lightgrey")
        ax.stairs(order, edges, fill=True, color=colour("predict"))
    ax.set_xticks(range(len(orders)), orders)
    ax.set_ylabel("words")
    ax.set_title("Each sentence, with its padding in grey", loc="left")
    return ax


def strategy_map(
    milliseconds: Sequence[float], megabytes: Sequence[float], batches: int = 20
) -> "Axes":
    """Measure which strategy wins, for a pure-Python metric behind a model that sleeps 10 ms."""
    ax = plots.axes(None, 1.4 + 0.7 * len(megabytes), 7.0)
    cells = list(itertools.product(enumerate(milliseconds), enumerate(megabytes)))
    with Progress("strategy map", len(cells), "cell", None) as bar:
        for done, ((x, cost), (y, size)) in enumerate(cells, 1):
            metrics = {"sum": SlowMetric(cost / 1000, "python")}
            job = SleepingModel(0.01), SlowLoader(batches, megabytes=size), metrics
            result = compare_strategies(*job, strategies=list(_STRATEGY_COLOURS), repeats=1)
            winner, speedup = result.best, result.table.speedup[result.best]
            ax.bar(x, 0.94, 0.96, y - 0.47, color=_STRATEGY_COLOURS[winner])
            label = winner + (f"\n{speedup:.1f}x" if winner != "serial" else "")
            ax.text(x, y, label, ha="center", va="center", color="black")
            bar.reach(done)
    ax.set_xticks(range(len(milliseconds)), [f"{cost:g} ms" for cost in milliseconds])
    ax.set_yticks(range(len(megabytes)), [f"{size:g} MB" for size in megabytes])
    ax.set(xlabel="the metric's cost for a batch", ylabel="size of a batch")
    ax.set_title("The fastest strategy (serial, unless it is clearly beaten)", loc="left")
    return ax


class _SimulatedGpu:
    """Work is queued at once, and reading a result waits for the queue."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    def launch(self, seconds: float) -> None:
        self._busy_until = max(self._busy_until, time.perf_counter()) + seconds

    def read(self) -> None:
        time.sleep(max(0.0, self._busy_until - time.perf_counter()))

    def __repr__(self) -> str:
        return "a simulated GPU: there is no real one here, so a sleep stands in for its queue"


class _RealGpu:
    def __init__(self) -> None:
        self._value = torch.ones(1, device="cuda")

    def launch(self, seconds: float) -> None:
        spin_on_gpu(int(seconds * 1.5e9))

    def read(self) -> None:
        self._value.item()

    def __repr__(self) -> str:
        return torch.cuda.get_device_name()


def some_gpu() -> _RealGpu | _SimulatedGpu:
    """Something to `launch(seconds)` of work on, and to `read()` a result from."""
    return _RealGpu() if torch.cuda.is_available() else _SimulatedGpu()
