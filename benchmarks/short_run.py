"""A short U-Net run in a process of its own, so that each way pays for its whole start-up.

`python short_run.py WAY IMAGES` prints its seconds and its scores. The hand-written way never waits
for a score before the end, as it saves each step to a file of its own.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, STEPS = 8, 10


def block(given, made):
    return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = block(1, 16), block(16, 32), block(48, 16)
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, image):
        fine = self.first(image)
        coarse = self.middle(nn.functional.max_pool2d(fine, 2))
        both = torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1)
        return self.head(self.last(both))


def loader(count):
    images = torch.randn(count, 1, 64, 64, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(images, images[:, 0].abs().long().clamp(max=2)), 8)


@torch.no_grad()
def score(model, batches):
    model.eval()
    loss = sum(nn.functional.cross_entropy(model(x), y).item() for x, y in batches)
    model.train()
    return loss / len(batches)


def in_place(model, batches, epochs):
    return [score(model, batches) for _ in epochs]


def start_peer(images):
    global JOB
    torch.set_num_threads(1)
    JOB = UNet(), loader(images)


def score_file(path):
    JOB[0].load_state_dict(torch.load(path, mmap=True))
    return score(*JOB)


def by_hand(model, batches, epochs):
    futures = []
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context, start_peer, (len(batches.dataset),))
    pool.submit(int)  # starts it now
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for epoch in epochs:
            torch.save(model.state_dict(), path := Path(folder, f"{epoch}.pt"))
            futures.append(pool.submit(score_file, path))
        return [it.result() for it in futures]


def with_evalkit(model, batches, epochs):
    import evalkit

    metrics = {"loss": evalkit.metrics.Mean(nn.functional.cross_entropy)}
    with evalkit.BackgroundValidator(model, batches, metrics) as validator:
        for epoch in epochs:
            validator.submit(epoch)
        results = validator.wait()
    return [it.scores["loss"] for it in results]


WAYS = {  # with torch's threads
    "in place": (in_place, 1),
    "in place on both cores": (in_place, 2),
    "torch.save": (by_hand, 1),
    "evalkit": (with_evalkit, 1),
}

if __name__ == "__main__":
    way, threads = WAYS[sys.argv[1]]
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, training, unseen = UNet(), list(loader(8 * STEPS)), loader(int(sys.argv[2]))
    optimiser = torch.optim.Adam(model.parameters())

    def epochs():
        for epoch in range(EPOCHS):
            for images, labels in training:
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimiser.step()
            yield epoch

    began = time.perf_counter()
    scores = way(model, unseen, epochs())
    print(json.dumps([time.perf_counter() - began, scores]))
