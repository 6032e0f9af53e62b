"""How often intervals hold the true value, and what a part and its intervals cost.

The data is simulated. A draw is a fresh set of samples from a population, whose score is the truth.
`python parts.py speakers` measures only the intervals of samples that come in groups.
"""

import math
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jiwer
import numpy as np
import torch
from common import listed, race, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.metrics import AUROC, Apply, Classification, Dice, Mean

DRAWS = 1000


def labels(random, count, classes=10, right=0.8, skew=0.0):
    shares = np.arange(1.0, classes + 1) ** -skew
    truth, guess = random.choice(classes, (2, count), p=shares / shares.sum())
    return np.where(random.random(count) < right, truth, guess), truth


def rare_labels(random, count):
    return labels(random, count, 100, 0.7, 1.0)


def ranked(random, count):
    truth = (random.random(count) < 0.3).astype(int)
    return random.normal(size=count) + 1.2 * truth, truth


def masks(random, count):
    """Regions of different sizes, and each case has a difficulty of its own."""
    truth = np.arange(64) < random.integers(8, 48, (count, 1))
    return truth ^ (random.random((count, 64)) < random.beta(2, 12, (count, 1))), truth


def logits(random, count):
    truth = random.integers(5, size=count)
    return 1.5 * random.normal(size=(count, 5)) + 3 * np.eye(5)[truth], truth


def transcripts(random, count):
    """Sentences of 3 to 30 words, as numbers, with 0 for no word."""
    truth = random.integers(1, 99, (count, 30)) * (
        np.arange(30) < random.integers(3, 31, (count, 1))
    )
    wrong = random.random((count, 30)) < random.beta(1, 5, (count, 1))
    return np.where(wrong & (truth > 0), random.integers(0, 9, (count, 30)), truth), truth


def word_error_rate(output, target):
    texts = (
        [" ".join(str(it) for it in row if it) for row in side.tolist()]
        for side in (target, output)
    )
    return jiwer.wer(*texts)


WER = Mean(word_error_rate, weight=lambda _, target: (target > 0).sum())
# What is scored, on how many samples, and the key of the score.
CASES = {
    "accuracy": (labels, 200, Classification(10), "accuracy"),
    "macro F1": (labels, 400, Classification(10), "f1"),
    "macro F1 over 100 skewed classes": (rare_labels, 400, Classification(100), "f1"),
    "AUROC": (ranked, 200, AUROC(), None),
    "Dice": (masks, 60, Dice(2), "dice"),
    "a mean loss": (logits, 200, Mean(nn.functional.cross_entropy), None),
    "corpus WER": (transcripts, 200, WER, None),
}
# The option that names the speaker, whether the samples are shuffled, and the subset.
SPEAKERS = {
    "groups=, in order": ("groups", False, None),
    "groups=, shuffled": ("groups", True, None),
    "ids=, in order": ("ids", False, None),
    "ids=, shuffled": ("ids", True, None),
    "groups=, subset=0.25": ("groups", False, 0.25),
}


class Rows(TensorDataset):
    def __getitems__(self, indices):
        return [it[indices] for it in self.tensors]


def scored(pair, metric, size=16, **options):
    loader = DataLoader(Rows(*map(torch.as_tensor, pair)), size, collate_fn=tuple)
    return evalkit.evaluate(lambda it: it, loader, {"it": metric}, **options)


def coverage(name):
    (sample, count, metric, key), random = CASES[name], np.random.default_rng(0)

    def pick(tree):
        return tree["it"][key] if key else tree["it"]

    truth = pick(scored(sample(random, 500_000), metric, 4096).metrics)
    draws = (scored(sample(random, count), metric, intervals=True) for _ in range(DRAWS))
    given = [it for draw in draws if not math.isnan((it := pick(draw.intervals))[0])]
    what, warned = f"Intervals that hold: {name}", f"{count} samples; {DRAWS - len(given)} warned"
    if given:
        held = 100 * np.mean([low <= truth <= high for low, high in given])
        return what, held, warned
    return what, None, warned


def speakers(way):
    """25 of 40 samples each, whose true accuracy and F1 are 0.8. No interval counts as a miss."""
    (option, shuffled, subset), random, held = SPEAKERS[way], np.random.default_rng(0), []
    both = {"mean": Mean(lambda x, y: (x == y).double()), "labels": Classification(2)}
    options = {"truth": lambda it: it[1], option: lambda it: it[2], "subset": subset}
    for _ in range(DRAWS):
        who, truth = np.arange(1000) // 40, random.integers(2, size=1000)
        wrong = random.random(1000) > random.beta(4, 1, 25)[who]
        order = random.permutation(1000) if shuffled else slice(None)
        columns = (it[order] for it in (truth ^ wrong, truth, who))
        metric = Apply(lambda *it: it, both)
        found = scored(columns, metric, 100, intervals=True, **options).intervals["it"]
        pairs = found["mean"], found["labels"]["accuracy"], found["labels"]["f1"]
        held.append([low <= 0.8 <= high for low, high in pairs])
    names, shares = ("a Mean", "accuracy", "macro F1"), 100 * np.mean(held, 0)
    return [
        (f"Intervals that hold for 25 speakers: {name}", share, f"{way}; {DRAWS} draws")
        for name, share in zip(names, shares, strict=True)
    ]


def report_held(what, held, detail):
    if held is None:
        report(what, "none given", detail=detail)
    else:
        report(what, held, "%", **{"least": 92} if held < 95 else {"most": 98}, detail=detail)


def false_winners():
    random, winners = np.random.default_rng(0), 0
    for _ in range(DRAWS):
        truth, hard = random.integers(2, size=400), random.beta(1, 4, 400)
        a, b = (
            scored((truth ^ (random.random(400) < hard), truth), Classification(2), intervals=True)
            for _ in "ab"
        )
        winners += "not shown" not in a.versus(b).verdict
    return 100 * winners / DRAWS


def costs():
    torch.manual_seed(0)
    layers = [it for n in (3, 32, 32) for it in (nn.Conv2d(n, 32, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    loader = DataLoader(TensorDataset(torch.rand(12_000, 3, 32, 32), torch.arange(12_000) % 10), 32)
    metrics = {"labels": Classification(10), "loss": Mean(nn.functional.cross_entropy)}
    ways = {"whole": {}, "subset": {"subset": 0.1}, "intervals": {"intervals": True}}
    times = race(
        {k: lambda it=it: evalkit.evaluate(model, loader, metrics, **it) for k, it in ways.items()}
    )
    detail = f"a small CNN, 12,000 images; {listed(times)}"
    report("Time for `subset=0.1`", times["subset"] / times["whole"], most=0.12, detail=detail)
    report("Time with `intervals=True`", times["intervals"] / times["whole"], most=1.05)
    projection("that CNN", lambda: (model, loader, metrics))


class Sleeping(nn.Module):
    """Its first call warms up."""

    seconds = 0.5

    def forward(self, inputs):
        time.sleep(self.seconds)
        self.seconds = 0.01
        return inputs


def sleeping_job():
    data = TensorDataset(torch.rand(4000, 3), torch.arange(4000) % 3)
    return Sleeping(), DataLoader(data, 20), {"labels": Classification(3)}


def projection(title, job):
    ratios = [
        evalkit.evaluate(*job(), subset=0.1, seed=seed).projected_seconds
        / evalkit.evaluate(*job()).profile.wall
        for seed in range(9)
    ]
    off = 100 * abs(np.median(ratios) - 1)
    detail = f"9 pairs, from {min(ratios):.2f}x to {max(ratios):.2f}x"
    report(f"Error of `projected_seconds`, for {title}", off, "%", most=20, detail=detail)


if __name__ == "__main__":
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        for rows in pool.map(speakers, SPEAKERS):
            for row in rows:
                report_held(*row)
        if sys.argv[1:] == ["speakers"]:
            sys.exit()
        winners = pool.submit(false_winners)
        for row in pool.map(coverage, CASES):
            report_held(*row)
        report("`versus` names a winner of two equal models", winners.result(), "%", most=7)
    costs()
    projection("a sleeping model", sleeping_job)
