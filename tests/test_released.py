"""What a released evalkit pickled or saved still opens, and gives the values that it gave then.

`python tests/test_released.py FOLDER` writes the fixture with whichever evalkit is imported.
"""

import importlib
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import evalkit
from evalkit import metrics

FIXTURES = Path(__file__).parent / "fixtures"
SCORES = torch.tensor([[0.1, 0.9], [0.8, 0.2], [0.3, 0.7]])
LABELS = torch.tensor([1, 0, 0])
MASKS = torch.tensor([[[0, 1], [1, 1]]]), torch.tensor([[[0, 0], [1, 1]]])
INPUTS = {
    "classification": (SCORES, LABELS),
    "auroc": (SCORES[:, 1], LABELS),
    "average precision": (SCORES[:, 1], LABELS),
    "dice": MASKS,
    "surface": MASKS,
    "mean": (SCORES, LABELS),
    "per batch": (1, 2),
    "apply": (SCORES, LABELS),
}


def objects():
    import torchmetrics
    from ignite.metrics import Accuracy
    from monai.metrics import MAEMetric
    from torcheval import metrics as torcheval

    from evalkit.integrations.lightning import AsyncMetrics

    inside = {
        "summed": torchmetrics.MeanAbsoluteError(),
        "listed": torchmetrics.classification.BinaryAUROC(),
        "torcheval summed": torcheval.BinaryAccuracy(),
        "torcheval listed": torcheval.BinaryAUROC(),
    }
    made = {
        "classification": metrics.Classification(2),
        "auroc": metrics.AUROC(),
        "average precision": metrics.AveragePrecision(),
        "dice": metrics.Dice(2),
        "surface": metrics.SurfaceDistance(2),
        "mean": metrics.Mean(torch.nn.functional.cross_entropy),
        "per batch": metrics.PerBatch(max, sum),
        "apply": metrics.Apply(second_column, inside),
    }
    for name, metric in made.items():
        metric.update(*INPUTS[name])
    profile = evalkit.Profile.load(FIXTURES / "format-1.json")
    job = (torch.clone, [(SCORES, LABELS)], {"m": metrics.Classification(2)})
    with evalkit.AsyncEvaluator(job[2]) as pool:
        pool.update(SCORES, LABELS), pool.compute()
        peek = pool.peek()
    list(ahead := evalkit.prefetch([1]))
    return made | {
        "profile": profile,
        "finding": profile.findings[0],
        "diff": profile.diff(profile),
        "result": evalkit.evaluate(*job),
        "comparison": evalkit.compare_strategies(*job, strategies="thread", repeats=1),
        "scaling": evalkit.scaling(lambda n: profile, n=[1, 2]),
        "peek": peek,
        "stats": ahead.stats,
        "rank": evalkit.launch(lambda rank: rank, devices="cpu")[0],
        "phase": evalkit.timed.predict,
        "error": evalkit.InputError("cause and fix"),
        "callback": AsyncMetrics({"m": metrics.Classification(2)}),
        "adapters": metrics.Apply(max, {"a": MAEMetric(), "b": Accuracy(output_transform=abs)}),
    }


def second_column(scores, labels):
    return scores[:, 1], labels


def validated_with(callback):
    import lightning

    class Echo(lightning.LightningModule):
        def validation_step(self, batch):
            return batch

    trainer = lightning.Trainer(callbacks=[callback], logger=False, accelerator="cpu")
    return trainer.validate(Echo(), torch.utils.data.DataLoader([(SCORES, LABELS)], None))


def about_a_profile(profile):
    findings = [(it.kind, it.seconds) for it in profile.findings]
    tables = [profile.summary(), profile.hotspots(), profile.lines(), profile.spans().head()]
    return [profile.seconds, profile.stages, findings, *(it.to_json() for it in tables)]


READERS = {
    "profile": about_a_profile,
    "finding": lambda it: (it.kind, it.seconds, bool(repr(it)), it == it),
    "diff": lambda it: it.table.to_json(),
    "result": lambda it: (it.metrics, it.samples, it.profile.forecast(), bool(repr(it))),
    "comparison": lambda it: (it.table.to_json(), it.best, bool(repr(it))),
    "scaling": lambda it: (it.measurements.to_json(), bool(repr(it))),
    "peek": lambda it: (it.metrics, it.batches),
    "stats": lambda it: (it.batches, it.seconds),
    "rank": lambda it: (it.index, it.world_size, str(it.device)),
    "phase": lambda it: it(abs)(-1),
    "error": str,
    "callback": validated_with,
    "adapters": lambda it: it.reset(),
}


def observed(name, value):
    if name in INPUTS:
        value.update(*INPUTS[name])  # it goes on from the state that it was saved in
    found = READERS.get(name, lambda metric: metric.compute())(value)
    text = json.dumps(found, default=lambda array: array.tolist())
    return json.loads(text, parse_float=lambda digits: f"{float(digits):.6g}")


def saved():
    return pickle.loads((FIXTURES / "released.pickle").read_bytes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*INPUTS, *READERS])
def test_a_pickle_opens_and_gives_the_same_values(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "second_column", second_column, raising=False)
    data, expected = saved()[name]
    found = observed(name, pickle.loads(data))
    if name == "result":  # a forecast is an estimate, which a release may refine
        before, now = (
            {k: float(it) for k, it in side.pop(2).items()} for side in (expected, found)
        )
        assert now == pytest.approx(before, rel=0.05)
    assert found == expected


def test_a_saved_profile_gives_the_same_values():
    profile = evalkit.Profile.load(FIXTURES / "format-1.json")
    assert observed("profile", profile) == saved()["profile"][1]


@pytest.mark.parametrize("line", (FIXTURES / "imports.txt").read_text().splitlines())
def test_a_public_import_works(line):
    module, *names = line.split()
    assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []


if __name__ == "__main__":
    pickles = {name: pickle.dumps(value) for name, value in objects().items()}
    both = {name: (data, observed(name, pickle.loads(data))) for name, data in pickles.items()}
    Path(sys.argv[1], "released.pickle").write_bytes(pickle.dumps(both))
