"""`attach` against Hugging Face's Trainer as it is, with one torch thread.

The models are small BERTs with random weights. Each peak of memory is from a process of its own, on
64 and on 640 samples. The slow metric is pure Python, sized to take as long as the model.
"""

import json
import resource
import sys
import tempfile

import numpy as np
import torch
import transformers as hf
from common import listed, python, race, report

from evalkit.integrations.transformers import attach
from evalkit.metrics import Classification, Mean, PerBatch

LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4}


def trainer_for(model, data, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = hf.TrainingArguments(tempfile.gettempdir(), per_device_eval_batch_size=8, **quiet)
    trainer = hf.Trainer(model, arguments, eval_dataset=data, **options)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def peak(way, samples):
    """In a process of its own. A batch's logits take 51 MB."""
    torch.manual_seed(0)
    config = hf.BertConfig(vocab_size=50_000, hidden_size=64, intermediate_size=256, **LAYERS)
    data = [{"input_ids": it, "labels": it} for it in torch.randint(50_000, (samples, 32))]

    def stock(it):
        return {"accuracy": np.mean(it.predictions.argmax(-1) == it.label_ids)}

    trainer = trainer_for(
        hf.BertForMaskedLM(config), data, compute_metrics=stock if way == "stock" else None
    )
    if way != "stock":
        right = Mean(lambda logits, labels: (logits.argmax(-1) == labels).double().mean(1))
        attach(trainer, {"accuracy": right})
    loss = trainer.evaluate()["eval_loss"]
    print(json.dumps([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, loss]))


def memory():
    found = {
        way: [json.loads(python(__file__, way, it).splitlines()[-1]) for it in (64, 640)]
        for way in ("attach", "stock")
    }
    assert found["attach"][1][1] == found["stock"][1][1]
    detail = ", ".join(f"{way} {a[0]:,.0f} MB to {b[0]:,.0f} MB" for way, (a, b) in found.items())
    small, large = found["attach"]
    what = "Peak memory at 10 times the samples, 50,000 words"
    report(what, large[0] / small[0], most=1.2, detail=detail)


def spin(rounds):
    """Pure Python, as most text metrics are."""
    return sum(it * it % 7 for it in range(rounds))


def speed():
    torch.manual_seed(0)
    config = hf.BertConfig(vocab_size=1000, hidden_size=256, intermediate_size=1024, **LAYERS)
    model = hf.BertForSequenceClassification(config)
    data = [{"input_ids": it, "labels": it[0] % 2} for it in torch.randint(1000, (400, 128))]

    def accuracy(it):
        return {"accuracy": np.mean(it.predictions.argmax(-1) == it.label_ids)}

    def pair(compute_metrics, metrics):
        stock = trainer_for(model, data, compute_metrics=compute_metrics)
        attach(ours := trainer_for(model, data), metrics)
        return {"stock": stock.evaluate, "attach": ours.evaluate}

    attach(alone := trainer_for(model, data, compute_metrics=accuracy))
    cheap = race({**pair(accuracy, {"it": Classification(2)}), "alone": alone.evaluate}, 9)
    report(
        "Time with a cheap metric",
        cheap["attach"] / cheap["stock"],
        most=1.03,
        detail=listed(cheap),
    )
    report("Time when it only profiles", cheap["alone"] / cheap["stock"], most=1.03)

    million = race({"spin": lambda: spin(10**6)}, 9)["spin"]
    rounds = round(cheap["stock"] / len(data) / million * 10**6)
    slow = race(
        pair(
            lambda it: {"slow": sum(spin(rounds) for _ in it.predictions)},
            {"slow": PerBatch(lambda logits, _: sum(spin(rounds) for _ in logits), sum)},
        ),
        5,
    )
    what = "Time with a pure-Python metric as slow as the model"
    report(what, slow["attach"] / slow["stock"], most=0.65, detail=listed(slow))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        peak(sys.argv[1], int(sys.argv[2]))
    else:
        memory()
        speed()
