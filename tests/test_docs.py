"""Every Python sample in the README and the manual runs, in its page's order."""

import json
import os
import re

import pytest
import torch
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "dslim/bert-base-NER"

pytestmark = pytest.mark.filterwarnings("ignore")


def samples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run(code):
    exec(compile(code, "<sample>", "exec"), namespace := {"__name__": "sample"})
    return namespace


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if samples(p) and p.stem != "recipes"], ids=lambda page: page.stem
)
def test_the_samples_run(page):
    assert len(run(samples(page))) > 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    assert [
        to
        for to in re.findall(r"\]\(([^)#]+)", page.read_text())
        if not (page.parent / to).exists()
    ] == []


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
    BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder), 2 * 2 / (3 + 7)


def test_the_recipes_give_the_right_scores(tmp_path):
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

    got = run(samples(ROOT / "docs" / "recipes.md").replace(MODEL, name))
    assert got["ner"].metrics["f1"] == pytest.approx(f1)
    assert got["coco"].metrics["ap"] == pytest.approx(51 / 101)  # half of COCO's recall steps
    assert got["speech"].metrics["wer"] == pytest.approx(2 / 6)
    ours = got["job"].run().metrics
    assert got["brain"].metrics["monai"]["dice"].item() == pytest.approx(ours["dice"]["dice"])
    assert got["brain"].metrics["monai"]["hausdorff"].item() == pytest.approx(ours["hausdorff"])
