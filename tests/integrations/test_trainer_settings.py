"""Another batch size or order leaves `eval_loss` as Trainer's own batches give it."""

import warnings

import pytest
import torch
import transformers as hf
from trainers import classifier, history, language_model, sentences, translator

from evalkit import InputError, Settings
from evalkit.integrations.transformers import attach

pytestmark = pytest.mark.filterwarnings("ignore")
SORTED = Settings(batch_size=3, sort_by=lambda row: len(row["input_ids"]))


class ByClass(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        return torch.nn.CrossEntropyLoss(torch.tensor([1.0, 9]))(outputs.logits, labels), outputs


class Hinge(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        return torch.nn.functional.multi_margin_loss(outputs.logits, labels), outputs


class Contrastive(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        logits = (outputs := model(inputs["input_ids"], inputs["attention_mask"])).logits
        pairs = torch.arange(len(logits))
        return torch.nn.functional.cross_entropy(logits @ logits.T, pairs), outputs


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({**row, "labels": row["input_ids"]} for row in sentences(11, 2))


def sharpened(trainer):
    """So that the losses of its tokens differ."""
    for weight in trainer.model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return trainer


@pytest.mark.parametrize(
    ("build", "options", "settings", "regroups"),
    [
        (language_model, {}, SORTED, True),
        (language_model, {"eval_dataset": Stream()}, Settings(batch_size=3), True),
        (language_model, {"dataloader_drop_last": True}, SORTED, True),
        (translator, {}, SORTED, True),
        (classifier, {"kind": ByClass}, SORTED, True),
        (classifier, {"kind": Hinge}, SORTED, True),
        (classifier, {"kind": Contrastive}, SORTED, False),
        (language_model, {"label_smoothing_factor": 0.1}, SORTED, False),
    ],
)
def test_eval_loss_stays(tmp_path, build, options, settings, regroups):
    trainer, sizes = sharpened(build(tmp_path, **options)), []
    own = trainer.evaluate()["eval_loss"]
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: sizes.append(len(inputs[0]))
    )
    attach(trainer, settings=settings)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert trainer.evaluate()["eval_loss"] == pytest.approx(own, rel=1e-5)
    assert (3 in sizes) == regroups or build is translator
    assert any("keeps Trainer's own batches" in str(it.message) for it in heard) != regroups


def test_also_in_the_background(tmp_path):
    trainer = sharpened(language_model(tmp_path, eval_strategy="steps", eval_steps=2, max_steps=2))
    attachment = attach(trainer, settings=SORTED, background=True, threads=1)
    trainer.train()
    attachment.close()
    assert history(trainer)[0]["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], 1e-5)


def test_a_term_that_few_samples_bring_into_the_loss_is_refused(tmp_path):
    rows = [{**row, "labels": int(at == 1)} for at, row in enumerate(sentences(11, 2))]

    class OnPositives(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            return outputs.loss + inputs["labels"].max(), outputs

    attach(trainer := classifier(tmp_path, kind=OnPositives, eval_dataset=rows), settings=SORTED)
    with pytest.raises(InputError, match="which samples share a batch"):
        trainer.evaluate()


def test_a_mean_on_another_thread_knows_its_loss_while_the_step_watches_for_that_loss():
    from evalkit.integrations.transformers.loss_shares import cross_entropies
    from evalkit.metrics import Mean

    loss, logits = torch.nn.functional.cross_entropy, torch.randn(7, 3)
    labels, metric = torch.tensor([0, 1, -100, 2, 2, 0, 1]), Mean(torch.nn.functional.cross_entropy)
    metric.update(logits[:2], labels[:2])
    with cross_entropies():
        metric.update(logits[2:], labels[2:])
    assert metric.compute() == pytest.approx(loss(logits, labels).item())
