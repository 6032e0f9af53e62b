"""How often `--diff --threshold 20` fails, on real runs that take turns on this machine.

A run trains a little, validates, and then does other work. A slower one stays busy after each
batch, for 30% of the time that the batch took.

The comparisons are windows over one series of runs, so those with several runs overlap. A run that
is 30% slower is only 8% over the threshold, and a slow spell of the machine can outlast ten runs.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from checkpoints import UNet
from common import report
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.cli.gate.runs import runs_in
from evalkit.cli.gate.verdict import Gate

ROUNDS, THRESHOLD = 100, 20
LOADER = DataLoader(TensorDataset(torch.rand(960, 1, 32, 32), torch.randint(3, (960, 32, 32))), 16)


class Sleeping(torch.nn.Module):
    def forward(self, images):
        time.sleep(0.003)
        return images * torch.ones(1, requires_grad=True)


@torch.no_grad()
def validate(model, is_slower):
    right, began = 0, time.perf_counter()
    for images, masks in LOADER:
        right += (model(images)[:, 0] == masks).sum().item()
        until = time.perf_counter() + 0.3 * (time.perf_counter() - began)
        while is_slower and time.perf_counter() < until:
            pass
        began = time.perf_counter()


def program(model, is_slower, file):
    with evalkit.profiling() as profile:
        for _ in range(random.randint(1, 3)):
            model.train()(LOADER.dataset[:8][0]).sum().backward()
        validate(model.eval(), is_slower)
        time.sleep(random.uniform(0, 0.1))
    profile.save(file)
    return runs_in(str(file))[0]


def measure(title, model, counts):
    sides = {"before": [], "same": [], "slower": []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(ROUNDS + 1):
            for name in random.sample(list(sides), 3):
                sides[name].append(program(model, name == "slower", Path(folder, "run.json")))
    for count in counts:
        windows = [slice(at, at + count) for at in range(1, ROUNDS + 2 - count)]
        for name, target in (("same", {"most": 5}), ("slower", {"least": 95})):
            gates = (Gate(sides["before"][it], sides[name][it], THRESHOLD) for it in windows)
            what = "identical runs" if name == "same" else "runs that are 30% slower"
            fails = 100 * statistics.fmean(not it.passes for it in gates)
            detail = f"{len(windows)} comparisons, from {ROUNDS} runs of each"
            report(f"{title}, {count} a side: fails on {what}", fails, "%", **target, detail=detail)


if __name__ == "__main__":
    random.seed(0)
    measure("A U-Net", UNet(), (1, 5, 10))
    measure("A sleeping model", Sleeping(), (1,))
