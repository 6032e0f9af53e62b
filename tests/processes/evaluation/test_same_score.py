"""Options that were not asked to change a score do not, to the last bit."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from ignite.metrics import Accuracy
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from unit.evaluation.test_same_score import Running

from evalkit import Settings, evaluate
from evalkit.metrics import AUROC, Apply, Classification, Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")


class Sentences(data.Dataset):
    """With a random transform."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        labels = (torch.arange(2 + index * 7 % 9) + index) % 3
        return torch.randn(len(labels), 3) + random.random() + np.random.rand(), labels, index


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class Buckets:
    """Other batches in each epoch. It draws as soon as it is asked for them."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def __len__(self):
        return 9

    def __iter__(self):
        self.epoch += 1
        order = torch.randperm(self.count).roll(self.epoch)
        return iter([it.tolist() for it in order.tensor_split(9)])


class Reversed(data.DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def padded(samples):
    inputs, labels, indices = zip(*samples, strict=True)
    return pad_sequence(inputs, True).float(), pad_sequence(labels, True, -100), list(indices)


def loader_of(samples, size=None, kind=data.DataLoader, **options):
    return kind(samples, size or 1, collate_fn=padded, **options)


LOADERS = {
    "plain": loader_of,
    "shuffled": lambda *it: loader_of(*it, shuffle=True, drop_last=True),
    "generator": lambda *it: loader_of(*it, shuffle=True, generator=torch.Generator()),
    "repeats": lambda *it: loader_of(*it, sampler=data.RandomSampler(it[0], True)),
    "stateful": lambda samples, _: loader_of(samples, batch_sampler=Buckets(len(samples))),
    "subclass": lambda *it: loader_of(*it, Reversed, shuffle=True),
    "workers": lambda *it: loader_of(*it, shuffle=True, num_workers=1),
    "persistent": lambda *it: loader_of(*it, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda samples, size: loader_of(Stream(samples), size),
    "list": lambda *it: list(loader_of(*it)),
}


def first_tokens(output, target):
    return output[:, 0], target[:, 0]


def in_batch_loss(output, _):
    return cross_entropy(output[:, 0] @ output[:, 1].T, torch.arange(len(output)))


def metrics():
    return {
        "in batch": Mean(in_batch_loss, weight=lambda output, _: len(output)),
        "per token": Mean(lambda output, target: cross_entropy(output.mT, target)),
        "each token": Mean(
            lambda output, target: cross_entropy(output.mT, target, reduction="none")
        ),
        "tokens": Apply(lambda output, target: (output.mT, target), Classification(3, -100)),
        "auroc": Apply(lambda output, target: (output[:, 0, 0], target[:, 0] == 0), AUROC()),
        "library": Apply(first_tokens, torchmetrics.F1Score("multiclass", num_classes=3)),
        "in order": Apply(first_tokens, {"theirs": Accuracy(), "ours": Classification(3)}),
        "running": Running(),
        "batches": PerBatch(lambda output, _: output.mul_(2).sum((1, 2)).tolist()),
    }


OPTIONS = {
    "intervals": [True],
    "ids": [lambda batch: batch[2], lambda batch: [f"n{it // 2}" for it in batch[2]]],
    "groups": [lambda batch: [it % 11 for it in batch[2]]],
    "seed": [1, 2],
    "subset": [1.0],
    "prefetch": [2],
    "progress": [True],
}


def score(kind, seed, names, /, **options):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    loader = LOADERS[kind](Sentences(random.randrange(40, 90)), random.choice([2, 5, 16]))
    chosen = {name: it for name, it in metrics().items() if name in names}
    result = evaluate(nn.Linear(3, 3), loader, chosen, truth=lambda batch: batch[1], **options)
    return repr((result.metrics, result.samples, result.batches, result.complete))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", LOADERS)
def test_options_leave_the_score_alone(kind, seed):
    chance = random.Random(f"{kind} {seed}")
    names, both = ["batches", *chance.sample(list(metrics()), 5)], {}
    if kind != "list" and chance.random() < 0.4:
        sort_by = None if kind == "stream" else lambda sample: len(sample[1])
        both["settings"] = Settings(batch_size=7, sort_by=sort_by)
    plain = score(kind, seed, names, **both)
    for _ in range(3):
        options = {name: chance.choice(OPTIONS[name]) for name in chance.sample(list(OPTIONS), 3)}
        if chance.random() < 0.3:  # one worker, as several add their sums in any order
            options |= {"strategy": "thread", "workers": 1}
        assert score(kind, seed, names, **both, **options) == plain, options


@pytest.mark.parametrize("kind", ["shuffled", "stateful"])
@pytest.mark.parametrize("where", [{"strategy": "process", "workers": 1}, {"devices": ["cpu"] * 2}])
def test_so_they_do_in_other_processes(kind, where, monkeypatch):
    def without_chance(self, index):  # each rank has a random state of its own
        labels = (torch.arange(2 + index % 5) + index) % 3
        return (torch.arange(len(labels) * 3.0).view(-1, 3) + index).sin(), labels, index

    monkeypatch.setattr(Sentences, "__getitem__", without_chance)
    options = {name: OPTIONS[name][0] for name in ("intervals", "ids", "groups")}
    assert score(kind, 0, metrics(), **where, **options) == score(kind, 0, metrics(), **where)
