"""Follows each measured finding's fix as it is printed, and compares its gain with the stated one.

The models are real architectures with random weights, so nothing is downloaded.
A trial times a few calls for a few seconds, so a small gain is rough. Smaller batches save page
faults, whose cost changes from run to run.
"""

import copy
import random
import textwrap

import torch
import transformers as hf
from common import race, report
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import evalkit

LOOP = "with torch.no_grad():\n    for batch in loader:\n        model(**batch)"


def lengths(count):
    return [min(256, 4 + int(random.lognormvariate(3.3, 0.8))) for _ in range(count)]


def tagger():
    def padded(samples):
        ids = pad_sequence(samples, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = hf.BertModel(hf.BertConfig(vocab_size=2000, intermediate_size=1024, **sizes))
    return model, [torch.randint(1, 2000, (it,)) for it in lengths(512)], 32, padded


def resnet():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    images = [{"pixel_values": it} for it in torch.rand(384, 3, 128, 128)]
    return hf.ResNetModel(hf.ResNetConfig(**sizes)), images, 96, None


def wide_layers():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))
    return model, [{"input": it} for it in torch.rand(256, 2048)], 1, None


def recurrent():
    def packed(samples):
        return {"input": pack_sequence(samples, enforce_sorted=False)}

    return nn.LSTM(128, 512, 2), [torch.rand(it, 128) for it in lengths(512)], 16, packed


def program(job, fix=""):
    """A fix is an argument of the loader, a block around the loop, or some lines above it."""
    model, data, size, collate = job
    options, (above, wraps, _) = {"batch_size": size}, fix.partition("    ...")
    if fix.startswith("batch_size="):
        options, above = eval(f"dict({fix})"), ""
    names = {"__name__": "__main__", "torch": torch, "model": copy.deepcopy(model).eval()}
    names["loader"] = DataLoader(data, collate_fn=collate, **options)
    if not wraps:
        exec(above, names)
    return lambda: exec(above + textwrap.indent(LOOP, "    ") if wraps else LOOP, names)


def follow(build):
    plain = program(job := build())
    plain()
    with evalkit.profiling(trials=True) as profile:
        plain()
    for finding in (it for it in profile.findings if it.basis == "measured" and it.fix):
        times = race({"before": plain, "after": program(job, finding.fix)}, repeats=3)
        stated, real = finding.seconds / profile.wall, 1 - times["after"] / times["before"]
        detail = f"{stated:.0%} of the time stated, {real:.0%} saved"
        what = f"Error of a stated gain: {finding.kind}, {build.__name__}"
        report(what, 100 * abs(stated / real - 1), "%", most=25, detail=detail)


if __name__ == "__main__":
    for build in (tagger, resnet, wide_layers, recurrent):
        random.seed(0), torch.manual_seed(0)
        follow(build)
