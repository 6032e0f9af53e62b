"""The samples in the README and the manual run, and so do the examples."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, python, script

import evalkit

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTENSIONS = ROOT / "examples" / "extensions"
MODEL = "dslim/bert-base-NER"

pytestmark = pytest.mark.filterwarnings("ignore")


def samples(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def run(code):
    exec(compile(code, "<sample>", "exec"), namespace := {"__name__": "sample"})
    return namespace


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """As in a clone, but what the samples write stays out of it."""
    for name in ("benchmarks", "examples", "tests", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def serial_accuracy(got):
    inputs, targets = (torch.cat(column) for column in zip(*got["job"].batches, strict=True))
    return pytest.approx((got["job"].model(inputs).argmax(1) == targets).double().mean().item())


def accuracy_in(result):
    return result.scores["digits/accuracy"]


def saved(name):
    return json.loads(Path(name).read_text())


# What each page's samples must come to.
CLAIMS = {
    "README": lambda got, shown: "dice=0." in shown and "worker 0" in shown,
    "api": lambda got, shown: "subset" in shown and "presharded" in shown,
    "architecture": lambda got, shown: " passed" in shown,
    "background": lambda got, shown: (
        accuracy_in(got["result"]) == got["scores"]["digits"]["accuracy"] == serial_accuracy(got)
        and got["batches"].stats.batches == len(got["loader"])
    ),
    "benchmarks": lambda got, shown: "faster_epochs" in shown,
    "faster": lambda got, shown: (
        "faster() " in shown
        and got["scores"] == pytest.approx(got["validate"]())
        and evalkit.Settings.load("settings.json") == got["tuned"].settings
    ),
    "findings": lambda got, shown: "small-batches" in shown and "batch_size=" in shown,
    "format": lambda got, shown: (
        saved("run.json")["format"] == "evalkit-profile" and saved("trace.json")["traceEvents"]
    ),
    "frameworks": lambda got, shown: (
        got["scoring"].result.scores["digits/accuracy"]
        == got["evaluator"].state.metrics["digits/accuracy"]
        > 0.9
        and "eval_labels/accuracy" in got["scores"]
        and "eval_labels/accuracy" in got["trainer"].state.log_history[-2]
        and got["background"].best_score > 0.8
        and got["callback"].best_model_score > 0.8
    ),
    "gate": lambda got, shown: "validation" in Path("comment.md").read_text().lower(),
    "metrics": lambda got, shown: 0.25 < float(shown) < 0.42,  # random labels give a third
    "parts": lambda got, shown: (
        got["part"].samples == 448
        and "this result is better" in shown
        and accuracy_in(got["ranking"].results[got["ranking"].best]) == serial_accuracy(got)
        and got["ranking"].work < 1
    ),
    "profiling": lambda got, shown: (
        Path("report.html").exists()
        and got["metric"].compute()["accuracy"] == serial_accuracy(got)
        and got["profile"].summary().calls["decode"] == len(got["job"].batches)
    ),
    "ranks": lambda got, shown: (
        accuracy_in(got["result"]) == got["second"]["digits"]["accuracy"] == serial_accuracy(got)
    ),
    "stuck": lambda got, shown: "Rank 0 has had 3 batches" in shown and "timed out" in shown,
    "training": lambda got, shown: [result.step for result in got["results"]] == [0, 3, 6],
    "tuning": lambda got, shown: (
        got["tuned"].table.change.str.contains("batch_size").any()
        and accuracy_in(got["result"]) == accuracy_in(got["by_hand"]) == serial_accuracy(got)
    ),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_samples_give_what_they_claim(page, capfd):
    if page.stem != "README":  # its commands install evalkit, and run these tests
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        commands = ["bash", "-ec", samples(page, "bash")]
        subprocess.run(commands, env={**os.environ, "PATH": path}, check=True)
    got = run(samples(page, "python"))
    assert CLAIMS[page.stem](got, shown := "".join(capfd.readouterr())), shown


def test_each_extension_takes_one_new_file(tmp_path):
    shutil.copytree(ROOT / "evalkit", tmp_path / "evalkit")
    files = [it.relative_to(EXTENSIONS) for it in EXTENSIONS.rglob("*.py")]
    assert len(files) == 5 and not any((ROOT / "evalkit" / it).exists() for it in files)
    shutil.copytree(EXTENSIONS, tmp_path / "evalkit", dirs_exist_ok=True)
    source = """
        import gc, time, torch, evalkit
        from evalkit.metrics.largest import Largest
        batches = [(torch.tensor([float(n)]), 0) for n in range(3)]
        with evalkit.profiling() as profile:
            result = evalkit.evaluate(abs, batches, {"m": Largest()}, strategy="logged")
            gc.collect(), evalkit.timed.phase("decode")(time.sleep)(0.5)
        print(result.metrics, "gc" in set(profile.spans().phase))
        print([it.kind for it in profile.findings])
        settings, job = evalkit.Settings(inference=True), (batches, {"m": Largest()})
        print(evalkit.evaluate(lambda x: x + x.clone().is_inference(), *job, settings=settings))
        print(evalkit.tune(abs, *job, vary="inference").table.change.tolist())
    """
    done = python(script(tmp_path, source), cwd=tmp_path)
    assert done.stdout.startswith("batch 0\nbatch 1\nbatch 2\n{'m': 2.0} True"), done.stderr
    assert "slow-decode" in done.stdout
    assert "m=3 (3 samples in 3 batches; inference)" in done.stdout
    assert "['baseline', 'inference']" in done.stdout


def tiny_tagger(folder):
    """Says B-LOC to everything, so it finds 2 of 3 entities with 7 guesses."""
    from transformers import BertConfig, BertForTokenClassification, BertTokenizer

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    model = BertForTokenClassification(
        BertConfig(vocab_size=5, id2label={0: "O", 1: "B-LOC"}, **sizes)
    )
    model.classifier.bias.data = torch.tensor([0.0, 99.0])
    model.save_pretrained(folder)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    BertTokenizer(str(folder / "vocab.txt")).save_pretrained(folder)
    return str(folder), 2 * 2 / (3 + 7)


def test_the_examples_give_the_right_scores(tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 10, 10], "area": 100, "iscrowd": 0}
    truth = {
        "info": {},
        "images": [{"id": 1}, {"id": 2}],
        "categories": [{"id": 1}],
        "annotations": [{**box, "id": 1}, {**box, "id": 2, "image_id": 2}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(truth))
    (tmp_path / "detections.json").write_text(json.dumps([{**box, "score": 0.9}]))
    name, f1 = (
        (MODEL, 1.0) if os.getenv("EVALKIT_TEST_DOWNLOADS") else tiny_tagger(tmp_path / "bert")
    )

    got = {}
    for example in ("entities", "monai_metrics", "coco", "word_error_rate"):
        got |= run(Path("examples", f"{example}.py").read_text().replace(MODEL, name))
    assert got["ner"].metrics["f1"] == pytest.approx(f1)
    assert got["coco"].metrics["ap"] == pytest.approx(51 / 101)  # half of COCO's recall steps
    assert got["speech"].metrics["wer"] == pytest.approx(2 / 6)
    ours = got["job"].run().metrics
    assert got["brain"].metrics["monai"]["dice"].item() == pytest.approx(ours["dice"]["dice"])
    assert got["brain"].metrics["monai"]["hausdorff"].item() == pytest.approx(ours["hausdorff"])
