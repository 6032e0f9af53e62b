"""The forecast from a serial run, against the time that each strategy then takes.

Each serial run forecasts the runs just after it, and their medians are compared. The figure is the
worst error among "thread", "process" and prefetching.
"""

import itertools
import statistics

import torch
from common import report

from evalkit.workloads import digits, mri, tagger
from evalkit.workloads.workload import Workload
from evalkit.workshop.stand_ins import SleepingModel, SlowLoader, SlowMetric

OPTIONS = {
    "thread": {"strategy": "thread"},
    "process": {"strategy": "process"},
    "prefetch": {"prefetch": 2},
}


class Multiplying(torch.nn.Module):
    """Keeps every core busy."""

    def forward(self, inputs):
        matrix = torch.ones(400, 400)
        for _ in range(16):
            matrix @ matrix
        return inputs


def check(name, workload, repeats=5):
    """Each serial run forecasts the runs just after it, and the medians are compared."""
    forecast, measured = {way: [] for way in OPTIONS}, {way: [] for way in OPTIONS}
    for _ in range(repeats + 1):
        predicted = workload.run().profile.forecast()
        for way, options in OPTIONS.items():
            forecast[way].append(predicted[way])
            measured[way].append(workload.run(**options).profile.wall)
    pairs = {
        way: [statistics.median(runs[way][1:]) for runs in (forecast, measured)] for way in OPTIONS
    }
    detail = ", ".join(f"{way} {f:.3g} s for {m:.3g} s" for way, (f, m) in pairs.items())
    report(
        f"Worst error: {name}",
        max(100 * abs(f / m - 1) for f, m in pairs.values()),
        "%",
        most=15,
        detail=detail,
    )


if __name__ == "__main__":
    check("MRI demo", mri.load())
    check("tagger demo", tagger.load().workload())
    check("digits demo", digits.load(), 21)
    models = {"sleeping": SleepingModel(0.02), "CPU-bound": Multiplying()}
    metrics = {"GIL-holding": SlowMetric(0.03, "python"), "GIL-free": SlowMetric(0.03, "native")}
    for (model_name, model), (metric_name, metric) in itertools.product(
        models.items(), metrics.items()
    ):
        check(
            f"{model_name} model, {metric_name} metric",
            Workload(model, SlowLoader(30, 0.005), {"m": metric}),
            3,
        )
