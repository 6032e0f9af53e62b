"""`tune` against a whole grid, and what it predicts against the real run.

It downloads DistilBERT and T5-small. `python benchmarks/tuning.py generator` runs one job.
"""

import functools
import itertools
import sys
import time

import torch
import transformers as hf
from common import listed, race, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.metrics import Classification, Mean
from evalkit.workloads import text
from evalkit.workloads.workload import Workload


def length(sample):
    return len(sample["input_ids"])


def classifier():
    return text.load(128), {"batch_size": [1, 2, 4, 8, 16, 32], "sort_by": [None, length]}


def generator():
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    data = [tokenizer(f"summarize: {it}", truncation=True) for it in text.paragraphs(64)]
    steps = {
        "predict": lambda model, batch: model.generate(**batch, max_new_tokens=8),
        "truth": lambda batch: batch["input_ids"],
    }
    copied = Mean(lambda new, old: ((new[..., None] == old[:, None]).any(2) & (new > 1)).sum(1))
    loader = DataLoader(data, 8, collate_fn=hf.DataCollatorWithPadding(tokenizer))
    grid = {"batch_size": [4, 8, 16, 32, 64], "sort_by": [None, length]}
    return Workload(model, loader, {"copied": copied}, steps), grid


def image_model():
    """ResNet-18, with random weights."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=10))
    loader = DataLoader(TensorDataset(torch.rand(384, 3, 128, 128), torch.arange(384) % 10), 96)
    steps = {"predict": lambda model, batch: model(batch[0]).logits}
    grid = {"batch_size": [2, 4, 8, 16, 32, 96], "channels_last": [False, True]}
    return Workload(model, loader, {"loss": Mean(nn.functional.cross_entropy)}, steps), grid


def recommender():
    layers = nn.Flatten(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 2)
    data = TensorDataset(torch.randint(50_000, (200_000, 2)), torch.randint(2, (200_000,)))
    model = nn.Sequential(nn.Embedding(50_000, 64), *layers)
    grid = {"batch_size": [64, 256, 512, 1024, 4096, 16384], "loader_workers": [0, 2]}
    return Workload(model, DataLoader(data, 16), {"clicks": Classification(2)}), grid


def seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def against_the_grid(build):
    """Each point of the grid runs once, and its best two then race `tune`'s choice."""
    job, grid = build()
    tuned = evalkit.tune(job.model, job.batches, job.metrics, **job.options)
    print(tuned, file=sys.stderr)
    variants = {"tuned": functools.partial(job.run, **tuned.options)}
    error = 100 * abs(tuned.seconds / race(variants, repeats=3)["tuned"] - 1)
    points = [
        evalkit.Settings(**dict(zip(grid, it, strict=True)))
        for it in itertools.product(*grid.values())
    ]
    runs = [functools.partial(job.run, settings=it) for it in points]
    best = sorted(runs, key=seconds)[:2]
    variants |= {"best": best[0], "second": best[1]}
    times = race(variants | {"as given": job.run} if build is classifier else variants, repeats=3)
    name, kept = build.__name__, tuned.table.change[tuned.table.kept].item()
    ratio = times["tuned"] / min(times["best"], times["second"])
    report(f"Tuned to the grid's best: {name}", ratio, most=1.1, detail=f"{kept}; {listed(times)}")
    report(f"Error of the predicted time: {name}", error, "%", most=15)
    if build is classifier:
        masks = [batch["attention_mask"] for batch in job.batches]
        real = sum(it.sum() for it in masks) / sum(it.numel() for it in masks)
        gain, padding = (
            times["as given"] / times["tuned"],
            f"{1 - real:.0%} of its tokens are padding",
        )
        report("DistilBERT's gain without a tolerance", gain, least=3.5, detail=padding)


def at_its_best():
    """Each batch is one large matrix product, so another size can gain little."""
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 10))
    data = TensorDataset(torch.rand(64, 64, 1024), torch.randint(10, (64, 64)))
    loss = Mean(lambda output, target: nn.functional.cross_entropy(output.mT, target))
    job = Workload(model, DataLoader(data, 16), {"loss": loss})
    tried, kept = 0, []
    for _ in range(20):
        tuned = evalkit.tune(job.model, job.batches, job.metrics, seconds=10)
        tried += len(tuned.table) - 1
        if tuned.options:
            times = race({"given": job.run, "kept": functools.partial(job.run, **tuned.options)})
            change = tuned.table.change[tuned.table.kept].item()
            kept.append(f"{change} is {times['given'] / times['kept']:.2f}x when timed again")
    detail = "; ".join([f"{tried} trials", *kept])
    report("Runs of 20 that keep nothing, at the best", 20 - len(kept), "", least=19, detail=detail)


if __name__ == "__main__":
    torch.manual_seed(0)
    wanted = sys.argv[1:]
    for build in (classifier, generator, image_model, recommender):
        if not wanted or build.__name__ in wanted:
            against_the_grid(build)
    if not wanted or at_its_best.__name__ in wanted:
        at_its_best()
