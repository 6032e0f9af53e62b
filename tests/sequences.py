"""Loaders whose targets say which samples each batch has."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from evalkit import Settings, evaluate


class Seen:
    """The batches of targets, in order."""

    def reset(self):
        self.batches = []

    def update(self, output, target):
        self.batches.append(target.tolist())

    def compute(self):
        return self.batches


def sequences(count):
    return [(torch.ones(1 + number * 5 % 7), number) for number in range(count)]


def padded(samples):
    return pad_sequence([it for it, _ in samples], True), torch.tensor([n for _, n in samples])


def length(sample):
    return len(sample[0])


def batches_of(loader, settings=None, **options):
    settings = Settings(**settings or {})
    return evaluate(nn.Identity(), loader, {"m": Seen()}, settings=settings, **options).metrics["m"]


def flat(batches):
    return [number for batch in batches for number in batch]
