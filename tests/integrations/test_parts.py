"""A fixed part often, and the whole at the end."""

import json

import lightning
import pytest
import torch
import trainers
from contests import METRICS, Hits, contest
from helpers import Total
from ignite.engine import Engine, Events, create_supervised_evaluator
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit import InputError
from evalkit.integrations import ignite, transformers
from evalkit.integrations.lightning import AsyncMetrics, BackgroundValidation
from evalkit.metrics import Classification, Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore")
MODELS, PLAIN = contest(400)
MODEL = MODELS[0.6]
LOADER = DataLoader(TensorDataset(*PLAIN.dataset.tensors, torch.arange(400)), 16)
TRUTH = {"truth": lambda batch: batch[1]}
WANTED = {"subset": 0.5, "seed": 4, "ids": lambda it: it[2], "groups": lambda it: it[2] // 4}


def right(**changes):
    return evalkit.evaluate(MODEL, LOADER, METRICS, **TRUTH, **WANTED | changes)


def assert_alike(result, other):
    assert (result.scores, result.samples, result.complete) == (
        other.scores,
        other.samples,
        other.complete,
    )
    assert result.intervals["c"]["f1"] == pytest.approx(other.intervals["c"]["f1"])
    assert result.cases.sort_values("id").values.tolist() == other.cases.values.tolist()
    assert bool(result.projected_seconds) != result.complete


def test_the_validator_scores_the_part_or_the_whole_and_metrics_remember_across_both():
    class Runs(Total):
        runs = 0

        def compute(self):
            self.runs += 1
            return self.runs

    with evalkit.BackgroundValidator(
        MODEL, LOADER, METRICS, threads=1, when_full="skip", **TRUTH, **WANTED
    ) as validator:
        assert validator.submit(0) and validator.submit(1, whole=True)
    part, whole = validator.finished()
    assert_alike(part, right())
    assert_alike(whole, right(subset=None))
    with evalkit.BackgroundValidator(
        MODEL, PLAIN, {"runs": Runs()}, threads=1, subset=60
    ) as validator:
        for step in range(4):
            validator.submit(step, whole=step % 2 == 1)
    assert [it.scores["runs"] for it in validator.finished()] == [1, 2, 3, 4]


class Module(lightning.LightningModule):
    """Training leaves the network as it is."""

    steps = 0

    def __init__(self):
        super().__init__()
        self.net, self.spare = MODEL, torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        self.steps += 1
        return self.spare.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0]), batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD([self.spare], 1.0)


def trainer_with(folder, *own, epochs=2, **options):
    options |= {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    return lightning.Trainer(
        callbacks=list(own), max_epochs=epochs, default_root_dir=folder, **options
    )


def test_lightning_in_the_background_chooses_by_the_part_alone(tmp_path):
    def run(epochs, resume=None, **changes):
        options = {"monitor": "c/accuracy", "dirpath": tmp_path, **TRUTH, **WANTED, **changes}
        trainer = trainer_with(
            tmp_path, callback := BackgroundValidation(LOADER, METRICS, **options), epochs=epochs
        )
        trainer.fit(Module(), [0], ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return callback, trainer.callback_metrics

    scores = {seed: right(seed=seed).scores["c/accuracy"] for seed in range(6)}
    low, high = (pick(scores, key=scores.get) for pick in (min, max))
    whole = right(subset=None)
    assert scores[low] < whole.scores["c/accuracy"] < scores[high]
    callback, logged = run(2, seed=low)
    assert callback.best_model_score == scores[low] == pytest.approx(logged["c/accuracy"].item())
    assert logged["whole/c/accuracy"].item() == pytest.approx(whole.scores["c/accuracy"])
    assert logged["c/f1_low"] < logged["c/f1"] < logged["c/f1_high"]
    assert_alike(callback.result, whole)
    assert run(3, tmp_path / "last.ckpt", seed=high)[0].best_model_score == scores[high]
    again = run(4, tmp_path / "last.ckpt", subset=None)[0]
    assert again.best_model_score == whole.scores["c/accuracy"]
    assert len(list(tmp_path.glob("best-*.ckpt"))) == 3


@pytest.mark.parametrize("strategy", ["serial", "process"])
def test_lightnings_fit_scores_the_part_and_validate_the_whole(tmp_path, strategy):
    callback = AsyncMetrics(METRICS, strategy=strategy, **WANTED)
    keeper = callbacks.ModelCheckpoint(tmp_path, monitor="c/f1", mode="max", save_last=True)
    trainer = trainer_with(tmp_path, callback, keeper)
    trainer.fit(module := Module(), [0], LOADER)
    assert_alike(callback.result, right())
    assert trainer.callback_metrics["c/f1_low"].item() == pytest.approx(
        right().intervals["c"]["f1"][0]
    )
    trainer.validate(module, LOADER, verbose=False)
    assert_alike(callback.result, right(subset=None))
    assert keeper.best_model_score.item() == pytest.approx(right().scores["c/f1"])
    resumed = trainer_with(tmp_path, AsyncMetrics(METRICS), keeper, epochs=3)
    with pytest.raises(InputError, match=r"of subset=0.5 with seed=4, and new .* all the data"):
        resumed.fit(Module(), [0], LOADER, ckpt_path=keeper.last_model_path)


def test_on_ranks_lightning_and_ignite_score_the_same_part(tmp_path):
    def on_rank(rank):
        evaluator = create_supervised_evaluator(MODEL, prepare_batch=lambda it, **_: it[:2])
        attachment = ignite.attach(evaluator, METRICS, distributed=True, **WANTED)
        evaluator.run(LOADER)
        attachment.close()
        callback = AsyncMetrics(METRICS, **WANTED)
        cluster = [TorchElasticEnvironment()]
        options = {"devices": 2, "strategy": "ddp_find_unused_parameters_true", "plugins": cluster}
        trainer_with(tmp_path, callback, **options).fit(Module(), DataLoader([0, 0]), LOADER)
        return attachment.result, callback.result

    for results in evalkit.launch(on_rank, devices=["cpu"] * 2):
        for result in results:
            assert_alike(result, right())


def test_an_ignite_evaluator_scores_the_same_part_in_each_run():
    evaluator, seen = create_supervised_evaluator(MODEL, prepare_batch=lambda it, **_: it[:2]), []
    metrics = METRICS | {"loss": Mean(torch.nn.functional.cross_entropy)}
    attachment = ignite.attach(
        evaluator, metrics, on_batch=lambda _, it: seen.append(it["loss"]), **WANTED
    )
    for _ in range(2):
        state = evaluator.run(LOADER)
        assert state.metrics["c/f1"] == state.metrics["f1"] == right().scores["c/f1"]
        assert state.metrics["c/f1_high"] == attachment.result.intervals["c"]["f1"][1]
    assert len(seen) == 2 * 13 and len(attachment.result.cases) == 200
    attachment.close()


def test_ignite_in_the_background_scores_the_whole_last_and_chooses_by_the_part(tmp_path):
    def run(start, **changes):
        trainer, heard = Engine(lambda *_: None), []
        options = {"monitor": "c/f1", "path": tmp_path / "best.pt", **TRUTH, **WANTED, **changes}
        background = ignite.attach_background(trainer, MODEL, LOADER, METRICS, threads=1, **options)
        background.evaluator.on(Events.COMPLETED)(lambda it: heard.append(it.state.metrics["c/f1"]))
        trainer.load_state_dict({"iteration": start, "epoch_length": 1, "max_epochs": start + 2})
        return background, trainer.run([0]).metrics, heard

    background, logged, heard = run(0)
    assert heard == [right().scores["c/f1"]] * 2 and background.best_score == heard[0]
    assert logged["whole/c/f1"] == right(subset=None).scores["c/f1"]
    assert_alike(background.result, right(subset=None))
    worse = min(range(6), key=lambda it: right(seed=it).scores["c/f1"])
    assert run(2, seed=worse)[0].best_score == right(seed=worse).scores["c/f1"] < heard[0]
    assert json.loads((tmp_path / "best-v1.pt.json").read_text())["c/f1"] == heard[0]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_trainer_evaluates_the_part_while_it_trains_and_else_the_whole(tmp_path, background, own):
    name = "accuracy" if own else "c/accuracy"
    options = {"eval_dataset": trainers.sentences(80, 1, wrong=3), "eval_strategy": "epoch"}
    options |= {"save_strategy": "epoch", "metric_for_best_model": name, "num_train_epochs": 2}
    options |= {"compute_metrics": trainers.accuracy} if own else {}
    trainer, metrics = (
        trainers.classifier(tmp_path, **options),
        None if own else {"c": Classification(2)},
    )
    attachment = transformers.attach(
        trainer, metrics, background=background, subset=40, intervals=not own
    )
    trainer.train()
    steps = {"predict": lambda model, it: model(**it).logits, "truth": lambda it: it["labels"]}
    job = trainer.model, trainer.get_eval_dataloader(), {"c": Classification(2)}
    part, whole = (evalkit.evaluate(*job, **steps, subset=it) for it in (40, None))
    last = trainers.history(trainer)[-1]
    assert last[f"eval_{name}"] == part.scores["c/accuracy"] and last["eval_subset"] == 40
    assert (attachment.result.samples, attachment.result.complete) == (40, False)
    assert own or last["eval_c/accuracy_low"] == pytest.approx(
        part.intervals["c"]["accuracy"][0], abs=0.02
    )
    best, final = trainer.state.best_metric, trainer.evaluate()
    assert final[f"eval_{name}"] == whole.scores["c/accuracy"] and "eval_subset" not in final
    assert trainer.state.best_metric == best and attachment.result.complete
    trainer.args.num_train_epochs = 3
    transformers.attach(trainer, metrics)
    with pytest.raises(InputError, match="of subset=40 with seed=0, and new"):
        trainer.train(resume_from_checkpoint=True)
    transformers.attach(trainer, metrics, subset=40)
    assert trainer.train(resume_from_checkpoint=True).global_step == 24


def test_trainer_gives_cases_by_the_ids_in_its_batches(tmp_path):
    trainer = trainers.classifier(tmp_path)
    attachment = transformers.attach(
        trainer, {"c": Classification(2)}, ids=lambda it: it["input_ids"].sum(1)
    )
    accuracy = trainer.evaluate()["eval_c/accuracy"]
    assert list(attachment.result.cases.id) == [sum(it["input_ids"]) for it in trainer.eval_dataset]
    assert attachment.result.cases.accuracy.mean() == pytest.approx(accuracy)


KEYED = {
    "m": PerBatch(
        lambda _, target: len(target), lambda it: {"f1": 0.5} | ({"late": 1.0} if it[1:] else {})
    )
}


def test_an_unknown_name_is_refused_before_the_first_step(tmp_path):
    module = Module()
    with pytest.raises(InputError, match="Choose one of: c/accuracy"):
        BackgroundValidation(PLAIN, METRICS, monitor="c/acc")
    for own, known in (
        ([BackgroundValidation(PLAIN, KEYED, monitor="m/f2", mode="max")], "m/f1, m/late"),
        ([BackgroundValidation(PLAIN, METRICS), callbacks.EarlyStopping("c/acc")], "c/accuracy"),
        ([AsyncMetrics(METRICS), callbacks.ModelCheckpoint(monitor="c/acc")], "c/accuracy"),
    ):
        with pytest.raises(InputError, match=f"Choose one of: {known}"):
            trainer_with(tmp_path, *own).fit(module, [0], PLAIN)
    assert module.steps == 0
    engine = Engine(lambda *_: None)
    ignite.attach_background(engine, MODEL, PLAIN, KEYED, monitor="f2", mode="max", threads=1)
    with pytest.raises(InputError, match="Choose one of: f1, late, m/f1"):
        engine.run([0])
    trainer = trainers.classifier(tmp_path, eval_strategy="epoch", metric_for_best_model="accuracy")
    transformers.attach(trainer, {"c": Classification(2), "hits": Hits()})
    with pytest.raises(InputError, match=r"metric_for_best_model='accuracy' .* c/accuracy"):
        trainer.train()
    assert engine.state.iteration == trainer.state.global_step == 0


def test_a_key_that_the_first_batch_lacks_is_not_refused(tmp_path):
    callback = BackgroundValidation(PLAIN, KEYED, monitor="m/late", mode="max")
    trainer_with(tmp_path, callback).fit(Module(), [0])
    assert callback.best_model_score == 1 and "step=1" in callback.best_model_path


@pytest.mark.parametrize("background", [False, True])
def test_trainers_part_is_the_same_in_any_order(tmp_path, background):
    def drawn(**options):
        data = {"eval_dataset": trainers.sentences(60, 1), "eval_strategy": "epoch"}
        trainer = trainers.classifier(tmp_path, **data, num_train_epochs=1)
        options |= {"subset": 30, "ids": lambda it: it["input_ids"].square().sum(1)}
        attachment = transformers.attach(trainer, {"c": Classification(2)}, **options)
        trainer.train()
        return sorted(attachment.result.cases.id)

    assert drawn() == drawn(background=background, settings=evalkit.Settings(sort_by="length"))


def test_lightnings_part_pairs_with_evaluates_and_is_never_cut_short(tmp_path):
    options = {"subset": 0.4, "intervals": True}
    trainer_with(tmp_path, callback := AsyncMetrics(METRICS, **options)).fit(Module(), [0], PLAIN)
    plain = evalkit.evaluate(MODEL, PLAIN, METRICS, **options)
    assert not callback.result.versus(plain).table.difference.any()
    limited = trainer_with(tmp_path, callback, limit_val_batches=2)
    limited.validate(Module(), PLAIN, verbose=False)
    assert not callback.result.complete
    with pytest.raises(InputError, match="limit_val_batches"):
        limited.fit(Module(), [0], PLAIN)
    assert not [name for name in vars(DataLoader([0])) if name.startswith("__pl_")]


def test_with_several_sets_a_name_must_say_which(tmp_path):
    own = AsyncMetrics(METRICS), callbacks.ModelCheckpoint(monitor="c/f1")
    with pytest.raises(InputError, match="c/f1/dataloader_idx_0"):
        trainer_with(tmp_path, *own).fit(Module(), [0], [PLAIN, PLAIN])
    sets = dict.fromkeys(("news", "web"), trainers.sentences(4, 1))
    trainer = trainers.classifier(tmp_path, eval_dataset=sets, metric_for_best_model="c/f1")
    transformers.attach(trainer, {"c": Classification(2)})
    with pytest.raises(InputError, match="'news_c/f1'"):
        trainer.train()


@pytest.mark.parametrize("causal", [True, False])
def test_perplexity_takes_what_trainer_gives(tmp_path, causal):
    make = trainers.language_model if causal else trainers.translator
    options = {"per_device_eval_batch_size": 9} | (
        {} if causal else {"predict_with_generate": False}
    )
    transformers.attach(
        trainer := make(tmp_path, **options), {"ppl": evalkit.metrics.Perplexity(shift=causal)}
    )
    scores = trainer.evaluate()
    batch = next(iter(trainer.get_eval_dataloader()))
    assert scores["eval_ppl"] == pytest.approx(trainer.model(**batch).loss.exp().item(), rel=1e-5)
