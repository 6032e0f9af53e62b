"""Under each framework, a fix runs as printed and does what it says. Work is counted, not timed."""

import time
from collections import Counter

import ignite.engine
import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import evalkit

TEXTS = [{"input_ids": torch.ones(it).long()} for it in ([120] + [15] * 7) * 8]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


def padded(samples):
    ids = pad_sequence([it["input_ids"] for it in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = nn.Sequential(nn.Embedding(2, 4), nn.Linear(4, 4)), Counter()

    def forward(self, input_ids, attention_mask):
        time.sleep(0.002 + input_ids.numel() * 1e-4)
        self.seen.update(tokens=input_ids.numel(), calls=not self.training)
        self.seen.update(short=torch.is_autocast_enabled("cpu"))
        return self.layers(input_ids) * attention_mask[..., None]

    def validation_step(self, batch):
        self(**batch).numpy()

    def training_step(self, batch):
        return self(**batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def program(framework, folder):
    """Its names, and the line that validates."""
    net, dev = Tagger().eval(), DataLoader(TEXTS, 8, collate_fn=padded)
    if framework == "lightning":
        runner = lightning.Trainer(accelerator="cpu", **QUIET)
        return {
            "net": net,
            "dev": dev,
            "runner": runner,
        }, "runner.validate(net, dev, verbose=False)"
    if framework == "ignite":
        runner = ignite.engine.create_supervised_evaluator(
            net, prepare_batch=lambda it, **_: (it, None), model_fn=lambda model, it: model(**it)
        )
        return {"net": net, "dev": dev, "runner": runner}, "runner.run(dev)"
    options = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[])
    runner = transformers.Trainer(net, options, padded, eval_dataset=TEXTS)
    return {"net": net, "runner": runner}, "runner.evaluate()"


FRAMEWORKS = pytest.mark.parametrize("framework", ["lightning", "ignite", "trainer"])


@FRAMEWORKS
def test_sorting(framework, tmp_path):
    names, cell = program(framework, tmp_path)
    names["__name__"], seen = "__main__", names["net"].seen
    with evalkit.profiling() as profile:
        exec(cell, names)
    (finding,), before = (it for it in profile.findings if it.kind == "padding"), seen.pop("tokens")
    exec(f"{finding.fix}\n{cell}", names)
    assert seen["tokens"] / before == pytest.approx(finding.evidence["tokens_left"], abs=0.01)


@FRAMEWORKS
def test_autocast(framework, tmp_path):
    names, cell = program(framework, tmp_path)
    with evalkit.autocast("bf16"):
        exec(cell, names)
    assert names["net"].seen["short"] == names["net"].seen["calls"] == 8


@pytest.mark.parametrize("given", [{}, {"val_check_interval": 0.5}, {"val_check_interval": 1}])
def test_validating_less_under_lightning(given):
    def fit(**options):
        net, few = Tagger(), DataLoader(TEXTS[1:5], 1, collate_fn=padded)
        options |= {"max_epochs": 4, "num_sanity_val_steps": 0, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", **QUIET, **options)
        trainer.fit(net, few, DataLoader(TEXTS[:2], 1, collate_fn=padded))
        return net.seen["calls"]

    with evalkit.profiling() as profile:
        before = fit(**given)
    (finding,) = (it for it in profile.findings if it.kind == "too-often")
    assert fit(**given | eval(f"dict({finding.fix})")) == before / 2
