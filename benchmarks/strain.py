"""Ten times the usual size in batches, classes and payload. Every score is checked.

Ten times the spans is in spans.py, and ten times each metric's input in metrics.py.
"""

import numpy as np
import torch
from common import listed, race, report

import evalkit
from evalkit.metrics import Classification, PerBatch

WAYS = {
    "serial": {},
    "thread": {"strategy": "thread"},
    "process": {"strategy": "process"},
    "prefetch": {"prefetch": 2},
    "3 ranks": {"devices": ["cpu"] * 3},
}


class InOrder:
    """Has no `merge`, so across ranks its inputs travel to rank 0."""

    def reset(self):
        self.ends = []

    def update(self, output, target):
        self.ends.append(int(output[-1]))

    def compute(self):
        return self.ends


class Numbered:
    """Batch `n` is filled with n, and is made when it is asked for."""

    def __init__(self, count, length):
        self.count, self.length = count, length

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if number >= self.count:
            raise IndexError(number)
        return torch.full((self.length,), number), torch.tensor(number)


def in_order(count, length):
    metrics = {"in order": InOrder(), "mergeable": PerBatch(lambda output, _: int(output[-1]))}
    return (
        Numbered(count, length),
        metrics,
        lambda s: s["in order"] == s["mergeable"] == [*range(count)],
    )


def batches(scale):
    return in_order(3000 * scale, 8)


def payload(scale):
    return in_order(12, 2_500_000 * scale)


def classes(scale):
    output, target = np.random.default_rng(0).integers(10_000 * scale, size=(2, 200, 256))
    output[:, ::2] = target[:, ::2]
    return (
        list(zip(torch.from_numpy(output), torch.from_numpy(target), strict=True)),
        {"m": Classification(10_000 * scale)},
        lambda scores: scores["m"]["accuracy"] == (output == target).mean(),
    )


def seconds(data, metrics, is_right):
    def run(options):
        assert is_right(evalkit.evaluate(lambda x: x, data, metrics, **options).metrics), options

    return race({way: lambda o=options: run(o) for way, options in WAYS.items()}, 1)


if __name__ == "__main__":
    jobs = {"30,000 batches": batches, "100,000 classes": classes, "200 MB batches": payload}
    for name, job in jobs.items():
        usual, tenfold = seconds(*job(1)), seconds(*job(10))
        report(
            f"Time for {name}, to a tenth of that: the worst way",
            max(tenfold[way] / usual[way] for way in WAYS),
            detail=f"{listed(tenfold)}; for a tenth, {listed(usual)}",
        )
