"""Comparing what Hugging Face's Trainer returns."""

import pytest
import torch
from torch import nn

import evalkit
from evalkit import InputError

INPUTS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))


def test_timings_among_the_scores_are_not_compared(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, inputs, labels):
            logits = super().forward(inputs)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def trainer(model, size):
        arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=size, use_cpu=True)
        return Trainer(model, arguments, eval_dataset=[{"inputs": x, "labels": 0} for x in INPUTS])

    model = Model(3, 2)
    trainers = {"a": trainer(model, 1), "b": trainer(model, 2), "c": trainer(Model(3, 2), 2)}
    comparison = evalkit.compare({name: it.evaluate for name, it in trainers.items()}, repeats=1)
    assert comparison.table.agrees.tolist() == [True, True, False]
    assert "eval_loss" in comparison.table.note["c"]
    assert "eval_samples_per_second" in str(comparison)
    with pytest.raises(InputError, match="no score"):
        evalkit.compare({"a": lambda: {"eval_runtime": 1.0, "epoch": 1}})
    scores = evalkit.compare({"a": lambda: {"mae_time": 1.0}, "b": lambda: {"mae_time": 2.0}})
    assert not scores.table.agrees["b"]
