"""`attach(background=True)`. A score must be what its step's checkpoint gets in the foreground."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from helpers import workers_alive
from trainers import ACCURACY, accuracy, classifier, history, scores, sentences, translator

from evalkit import InputError
from evalkit.integrations.transformers import attach
from evalkit.metrics import Mean

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "max_steps": 16}
LATE = {"background": True, "threads": 1}


@pytest.fixture(autouse=True)
def forget_the_precision():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Halved(hf.Trainer):
    def compute_loss(self, *args, **kwargs):
        found = super().compute_loss(*args, **kwargs)
        return (found[0] / 2, found[1]) if isinstance(found, tuple) else found / 2


def tokens(prediction):
    return {"sum": prediction.predictions.sum()}


@pytest.mark.parametrize(
    ("build", "options", "metrics"),
    [
        (classifier, {"compute_metrics": accuracy, "kind": Halved}, None),
        (classifier, {"eval_dataset": {"a": sentences(5, 1), "b": sentences(9, 2)}}, None),
        (classifier, {"compute_metrics": accuracy, "bf16": True}, ACCURACY),
        (translator, {"compute_metrics": tokens, "generation_num_beams": 2}, None),
    ],
    ids=["a loss of its own", "two sets", "bf16", "generation"],
)
def test_each_score_is_that_of_its_steps_checkpoint(tmp_path, build, options, metrics):
    trainer = build(tmp_path, **STEPS, logging_steps=1, **options)
    attachment = attach(trainer, metrics, max_pending=2, **LATE)
    trainer.train()
    late, stock = history(trainer), build(tmp_path, **options)
    assert sorted({it["step"] for it in late}) == [4, 8, 12, 16]
    for entry in late:
        stock._load_from_checkpoint(str(tmp_path / f"checkpoint-{entry.pop('step')}"))
        expected = scores(stock.evaluate())
        del entry["epoch"]
        assert entry == pytest.approx({name: expected[name] for name in entry}, rel=1e-5)
        assert len(entry) == (2 if "compute_metrics" in options else 1)
    assert [it["step"] for it in trainer.state.log_history if "loss" in it] == list(range(1, 17))
    assert len(attachment.profiles) == len(late) and not workers_alive()


@pytest.mark.parametrize("schedule", [STEPS | {"max_steps": 200}, {"num_train_epochs": 40}])
def test_the_best_checkpoint_outlives_rotation_and_training_stops_early(tmp_path, schedule):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch"} if len(schedule) == 1 else {}
    options |= {"load_best_model_at_end": True, "save_total_limit": 1, **schedule}
    trainer = classifier(tmp_path, callbacks=[hf.EarlyStoppingCallback(2)], **options)
    attach(trainer, ACCURACY, max_pending=3, **LATE)
    trainer.train()
    losses = {it["step"]: it["eval_loss"] for it in history(trainer)}
    best = min(losses, key=losses.get)
    assert [it.name for it in tmp_path.iterdir()] == [f"checkpoint-{best}"]
    assert Path(trainer.state.best_model_checkpoint).name == f"checkpoint-{best}"
    assert len([step for step in losses if step > best]) <= 3 and trainer.state.global_step < 200
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[best], rel=1e-5)


def test_resuming_scores_the_step_that_was_pending(tmp_path):
    def trained(resume):
        trainer = classifier(tmp_path, **STEPS, load_best_model_at_end=True)
        attach(trainer, ACCURACY, **LATE)
        trainer.train(resume)
        return history(trainer), trainer.state.best_model_checkpoint

    whole, best = trained(None)
    assert [it["step"] for it in whole] == [4, 8, 12, 16]
    assert trained(str(tmp_path / "checkpoint-8")) == (whole, best)


def test_a_loss_sees_the_trainer_and_the_data_as_they_are_at_its_step(tmp_path):
    class Distilling(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            found = super().compute_loss(*args, **kwargs)
            gain = self.gains[-1] * self.teacher.bias.item()
            return (found[0] * gain, found[1]) if isinstance(found, tuple) else found

    def history_of(**options):
        class Changing(hf.TrainerCallback):
            def on_step_end(self, *_, **__):
                trainer.gains.append(np.float32(len(trainer.gains)))
                trainer.teacher.bias.data += 1
                trainer.eval_dataset = sentences(len(trainer.gains), 1)

        quiet = {"callbacks": [Changing()], "kind": Distilling, "learning_rate": 0.0}
        trainer = classifier(tmp_path, **STEPS, **quiet)
        trainer.gains, trainer.teacher = [1.0], torch.nn.Linear(1, 1)
        attach(trainer, **options)
        trainer.train()
        return history(trainer)

    assert history_of(**LATE) == [pytest.approx(it, rel=1e-5) for it in history_of()]


def test_what_a_subclass_gathers_for_its_log_is_logged(tmp_path):
    class Gathering(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            stage = self.gathered["train" if model.training else "eval"]
            stage.setdefault("width", []).append(inputs["input_ids"].shape[1])
            return super().compute_loss(model, inputs, *args, **kwargs)

        def log(self, logs, *args):
            name = "train" if self.model.training else "eval"
            logs.update({f"{name}_{key}": sum(it) for key, it in self.gathered[name].items()})
            self.gathered[name].clear()
            super().log(logs, *args)

    def widths(**options):
        trainer = classifier(tmp_path, **STEPS, kind=Gathering)
        trainer.gathered = {"train": {}, "eval": {}}
        attach(trainer, **options)
        trainer.train()
        return [(it["step"], it["eval_width"]) for it in history(trainer) if "eval_loss" in it]

    assert widths(**LATE) == widths() == [(step, 5 + 8 + 6 + 7) for step in (4, 8, 12, 16)]


def test_a_callback_that_swaps_weights_back_too_late_is_refused(tmp_path):
    class Swapping(hf.TrainerCallback):
        def on_evaluate(self, *_, model, **__):
            model.classifier.weight.data *= 2

    attach(trainer := classifier(tmp_path, callbacks=[Swapping()], **STEPS), **LATE)
    with pytest.raises(InputError, match=r"changes the model in on_evaluate"):
        trainer.train()


def test_a_callback_that_saves_when_a_score_comes_is_refused(tmp_path):
    class Saving(hf.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            control.should_save = True

    options = {**STEPS, "save_strategy": "no"}
    attach(trainer := classifier(tmp_path, callbacks=[Saving()], **options), **LATE)
    with pytest.raises(InputError, match="asks to save in on_evaluate"):
        trainer.train()


def test_training_is_what_it_would_be_with_no_evaluation(tmp_path):
    (plain := classifier(tmp_path, max_steps=16)).train()
    attach(trainer := classifier(tmp_path, **STEPS), **LATE)
    trainer.train()
    assert all(map(torch.equal, plain.model.parameters(), trainer.model.parameters()))


def test_an_error_on_either_side_ends_the_validator(tmp_path):
    class Failing(hf.TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyError("mine")

    attach(trainer := classifier(tmp_path, callbacks=[Failing()], **STEPS), **LATE)
    with pytest.raises(KeyError, match="mine"):
        trainer.train()
    attach(trainer := classifier(tmp_path, **STEPS), {"bad": Mean(lambda *_: 1 / 0)}, **LATE)
    with pytest.raises(RuntimeError, match=r"(?s)step 4 failed.*division by zero"):
        trainer.train()
    assert not workers_alive()


def test_what_needs_a_score_at_once_is_refused(tmp_path):
    class Own(hf.Trainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs)

    for options, reason in (
        ({"save_strategy": "best", "metric_for_best_model": "loss"}, "save the wrong weights"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "needs each score at once"),
        ({"kind": Own}, r"Own has an evaluate\(\) of its own"),
        ({"eval_strategy": "no"}, "Set eval_strategy"),
    ):
        with pytest.raises(InputError, match=reason):
            attach(classifier(tmp_path, **STEPS | options), background=True)
