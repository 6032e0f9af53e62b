"""Checkpoints as Lightning and Trainer save them."""

import argparse

import lightning
import peft
import pytest
import torch
import trainers
import transformers as hf
from contests import METRICS, contest
from torch.utils.data import DataLoader

import evalkit
from evalkit.metrics import Perplexity

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.loss = torch.nn.Linear(6, 3), torch.nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_lightnings_files_load_into_the_module_or_the_network_inside(tmp_path):
    loader, module = contest(500)[1], Module(argparse.Namespace(folder=tmp_path))
    every = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    lightning.Trainer(callbacks=[every], max_epochs=4, accelerator="cpu", logger=False).fit(
        module, loader
    )
    right = evalkit.evaluate(module, loader, METRICS).scores
    for model in (Module(None), torch.nn.Linear(6, 3)):
        ranking = evalkit.best_of(
            tmp_path.glob("*.ckpt"), loader, METRICS, monitor="c/f1", model=model
        )
        assert (
            ranking.best.endswith("epoch=3.ckpt") and ranking.results[ranking.best].scores == right
        )


@pytest.mark.parametrize("shard", [None, "3KB"])
def test_trainers_folders_of_a_language_model_with_tied_weights(tmp_path, shard):
    trainer = trainers.language_model(tmp_path, save_strategy="epoch", num_train_epochs=3)
    trainer.model.config.tie_word_embeddings = True
    trainer.model.lm_head.weight = trainer.model.model.embed_tokens.weight
    trainer.train()
    folders = {it.name: it for it in tmp_path.glob("checkpoint-*")}
    if shard:
        trainer.model.save_pretrained(tmp_path / "shards", max_shard_size=shard)
        folders["checkpoint-9"] = tmp_path / "shards"
    loader = DataLoader(list(trainer.train_dataset) * 12, 8, collate_fn=trainers.padded)
    steps = {"predict": lambda model, batch: model(**batch), "truth": lambda batch: batch["labels"]}
    job, fresh = (loader, {"ppl": Perplexity()}), hf.LlamaForCausalLM(trainer.model.config)
    ranking = evalkit.best_of(folders, *job, model=fresh, **steps)
    assert ranking.best == "checkpoint-9" and len(ranking.results) == 3
    assert (
        ranking.results[ranking.best].scores
        == evalkit.evaluate(trainer.model, *job, **steps).scores
    )


def test_a_model_that_transformers_saves_under_other_keys(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = hf.MixtralConfig(
        vocab_size=9, num_hidden_layers=1, num_key_value_heads=2, num_local_experts=2, **sizes
    )
    saved, fresh = hf.MixtralForCausalLM(config), hf.MixtralForCausalLM(config)
    saved.save_pretrained(tmp_path)
    job = [(torch.arange(8)[None],) * 2], {"ppl": Perplexity()}
    ranking = evalkit.best_of({"a": tmp_path}, *job, model=fresh)
    assert ranking.results["a"].scores == evalkit.evaluate(saved, *job).scores


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_loads_from_its_folder_or_its_dict(tmp_path, kind):
    def adapted():
        return peft.get_peft_model(trainers.language_model(tmp_path).model, ADAPTERS[kind]())

    trained, fresh = adapted(), adapted()
    for weight in filter(lambda it: it.requires_grad, trained.parameters()):
        weight.data += torch.randn(weight.shape)
    trained.save_pretrained(tmp_path)
    job = [(torch.arange(8)[None],) * 2], {"ppl": Perplexity()}
    steps = {"predict": lambda model, batch: model(batch[0]).logits[:, -8:]}
    candidates = {
        "folder": tmp_path,
        "dict": peft.get_peft_model_state_dict(trained),
        "fresh": fresh,
    }
    before, right = (evalkit.evaluate(it, *job, **steps).scores for it in (fresh, trained))
    results = evalkit.best_of(candidates, *job, model=fresh, **steps).results
    assert (
        results["folder"].scores
        == results["dict"].scores
        == right
        != before
        == results["fresh"].scores
    )


def test_an_adapter_of_another_scale_is_refused(tmp_path):
    models = [
        peft.get_peft_model(trainers.language_model(tmp_path).model, peft.LoraConfig(lora_alpha=it))
        for it in (8, 32)
    ]
    models[0].save_pretrained(tmp_path)
    with pytest.raises(evalkit.InputError, match="lora_alpha=8, and the model has 32"):
        evalkit.best_of([tmp_path], [], {"ppl": Perplexity()}, model=models[1])
