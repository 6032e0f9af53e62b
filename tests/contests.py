"""Candidates whose true order is known: one classifier, with more and more noise in its weights."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.metrics import Classification

METRICS = {"c": Classification(3)}


class Counting(nn.Linear):
    rows = 0

    def forward(self, inputs):
        Counting.rows += len(inputs)
        return super().forward(inputs)


def contest(samples=2000, noise=(0.9, 0.0, 0.6, 1.5, 0.4), **loader):
    torch.manual_seed(0)
    teacher, inputs, models = Counting(6, 3), torch.randn(samples, 6), {}
    teacher.weight.data *= 4
    labels = (teacher(inputs) + 0.5 * torch.randn(samples, 3)).argmax(1)
    for it in noise:
        models[it] = copy.deepcopy(teacher)
        models[it].weight.data += it * torch.randn(3, 6)
    Counting.rows = 0
    return models, DataLoader(TensorDataset(inputs, labels), **{"batch_size": 50} | loader)


def plain_scores(models, loader, metrics, name, **options):
    return {
        k: evalkit.evaluate(it, loader, metrics, **options).scores[name] for k, it in models.items()
    }


class Hits:
    """Has no merge."""

    higher_is_better = True

    def reset(self):
        self.hits = []

    def update(self, output, target):
        self.hits += (output.argmax(1) == target).tolist()

    def compute(self):
        return sum(self.hits) / len(self.hits)
