"""Small programs for `faster`, on a clock that only their own work moves.

The time and the counts are context variables. `faster` cannot see into those, so they do not
count as a model's state.
"""

import contextlib
import contextvars
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import evalkit

NOW = contextvars.ContextVar("now", default=0.0)
RUNS = contextvars.ContextVar("runs", default=())


def takes(seconds, name=""):
    NOW.set(NOW.get() + seconds)
    if name:
        RUNS.set((*RUNS.get(), name))


def runs(name):
    return RUNS.get().count(name)


class Net(nn.Module):
    """It is faster in small batches, and in channels_last. `quirk` wraps its work."""

    def __init__(self, quirk=None, name="net"):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.head, self.quirk, self.name, self.scale = nn.Linear(4, 3), quirk, name, 1.0
        self.register_buffer("count", torch.zeros(()))
        self.log = []

    def forward(self, images):
        return self.quirk(self, images) if self.quirk else self.work(images)

    def work(self, images):
        slowness = 2 if self.convolution.weight.is_contiguous() else 1
        takes(0.002 * slowness * len(images) ** 2, self.name)
        return self.scale * self.head(self.norm(self.convolution(images)).mean((2, 3)))


class Tagger(nn.Module):
    """It takes time for each token. `pooling` says what it gives."""

    def __init__(self, pooling="masked"):
        super().__init__()
        self.table, self.head, self.pooling = nn.Embedding(20, 7), nn.Linear(7, 3), pooling

    def forward(self, ids, mask):
        takes(1e-4 * ids.numel())
        steps = self.head(self.table(ids))
        if self.pooling == "masked":
            return (steps * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return steps.mean(1) if self.pooling == "unmasked" else steps


def images(count=160, size=16, **options):
    data = TensorDataset(torch.rand(count, 2, 4, 4), torch.arange(count) % 3)
    return DataLoader(data, size, **options)


def sentences(count=160, size=16):
    mask = torch.arange(120) < torch.randint(2, 30, (count, 1))
    return DataLoader(TensorDataset(torch.randint(20, (count, 120)), mask.long()), size)


class Slow(Dataset):
    def __init__(self, count=32, after=None):
        self.images, self.after = torch.rand(count, 2, 4, 4), after

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        takes(0.05, "read")
        image = self.images[index]
        return self.after(self, image) if self.after else image, index % 3


@torch.no_grad()
def validate(model, loader):
    model.eval()
    return [model(*batch[: 2 if isinstance(model, Tagger) else 1]).clone() for batch in loader]


def train(model, loader, after_an_epoch, epochs=3, teacher=None):
    optimiser, scores = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(epochs):
        model.train()
        for inputs, labels in loader:
            with torch.no_grad():
                targets = labels if teacher is None else teacher(inputs).softmax(1)
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimiser.step(), optimiser.zero_grad()
        scores.append(after_an_epoch())
    return scores, [model.state_dict(), optimiser.state_dict()["state"]]


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def both_ways(build, settings=None, seed=0):
    """`build()` gives a program. What it returns plainly and under `faster`, and the run."""
    found = []
    for block in (contextlib.nullcontext(), evalkit.faster(settings)):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed), RUNS.set(())
        program = build()
        with block as run:
            outcome = program()
        found.append((outcome, draws()))
    (plain, plain_draws), (changed, changed_draws) = found
    assert changed_draws == plain_draws
    return plain, changed, run


def same(one, other):
    torch.testing.assert_close(other, one, rtol=1e-4, atol=1e-5, equal_nan=True)


def identical(one, other):
    torch.testing.assert_close(other, one, rtol=0, atol=0, equal_nan=True)


def used(run):
    table = run.table
    return {
        it.partition("=")[0] for it in table.change[(table.status == "kept") & (table.calls > 0)]
    }


def notes(run):
    return " ".join(run.table.note)
