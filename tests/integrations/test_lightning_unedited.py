"""`ProfileValidation()` and `AsyncMetrics()`, on modules that know nothing of evalkit."""

import copy
import pickle
import threading
import time

import lightning
import pandas
import pytest
import torch
import torchmetrics as tm
from helpers import python, script
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from evalkit import BackgroundError, EvalkitWarning, InputError
from evalkit.integrations.lightning import AsyncMetrics, ProfileValidation
from evalkit.metrics import Classification

pytestmark = pytest.mark.filterwarnings("ignore")
THREE = {"task": "multiclass", "num_classes": 3}


class Where(tm.SumMetric):
    """It also sets an attribute that is no state."""

    thread = None

    def update(self, output, target):
        self.thread = threading.current_thread().name
        super().update(output.sum())


class Module(lightning.LightningModule):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.step = torch.nn.Linear(4, 3), step
        self.f1, self.auroc, self.where = tm.F1Score(**THREE), tm.AUROC(**THREE), Where()
        macro = {**THREE, "average": "macro"}
        self.several = tm.MetricCollection(
            [tm.Precision(**macro), tm.Recall(**macro), tm.AUROC(**THREE)]
        )

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        return self.step(self, self.net(batch[0]), batch[1])

    test_step = validation_step

    def on_validation_epoch_end(self):
        if self.auroc.update_called:
            self.log("auroc", self.auroc.compute())
            self.auroc.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def loader():
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, torch.arange(40) % 3), 8)


def fit(folder, step, *callbacks):
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=list(callbacks), logger=CSVLogger(folder), **options
    )
    trainer.fit(module := Module(step), loader(), loader())
    return module, pandas.read_csv(f"{trainer.log_dir}/metrics.csv")


def without_timings(logged):
    logged = logged.filter(regex="^(?!validation_time)")
    return logged.dropna(how="all", subset=logged.columns.drop(["epoch", "step"])).reset_index(
        drop=True
    )


def as_usual(self, output, target):
    self.f1(output, target)
    self.log("f1", self.f1)
    self.auroc.update(output, target)
    self.several.update(preds=output, target=target)
    self.log_dict(self.several)
    self.where(output, target)
    self.log("where", self.where)


def with_values_for_each_batch(self, output, target):
    self.log("f1", self.f1(output, target))
    self.several(output, target)
    self.log_dict(self.several, on_step=True, on_epoch=True)
    self.auroc.update(output, target)
    self.log("so far", self.auroc.compute())
    self.where.update(output, target)
    self.log("where", self.where)


@pytest.mark.parametrize("step", [as_usual, with_values_for_each_batch])
@pytest.mark.parametrize("options", [{}, {"strategy": "process", "workers": 2}])
def test_taking_the_modules_metrics_over_changes_nothing_that_is_logged(tmp_path, step, options):
    plain, expected = fit(tmp_path, step)
    module, logged = fit(tmp_path, step, AsyncMetrics(**options))
    pandas.testing.assert_frame_equal(without_timings(logged), expected, check_exact=True)
    assert plain.where.thread == "MainThread" and module.where.thread is not None
    assert options or module.where.thread != "MainThread"
    assert pickle.loads(pickle.dumps(module.several)) and "log" not in vars(module)


def sets_a_threshold(self, output, target):
    self.binary.threshold = 0.1 * len(self.seen) % 1
    self.seen.append(0)


TOUCHES = {
    "state": lambda self, *_: self.seen.append(self.f1.tp.tolist()),
    "metric_state": lambda self, *_: self.seen.append(self.f1.metric_state["fp"].tolist()),
    "state_dict": lambda self, *_: self.seen.append(self.state_dict()["f1.tn"].tolist()),
    "count": lambda self, *_: self.seen.append((self.f1.update_count, self.f1.update_called)),
    "vars": lambda self, *_: self.seen.append(vars(self.f1)["tp"].tolist()),
    "copy": lambda self, *_: self.seen.append(float(copy.deepcopy(self.f1).compute())),
    "pickle": lambda self, *_: self.seen.append(pickle.loads(pickle.dumps(self.f1)).tp.tolist()),
    "member": lambda self, *_: self.seen.append(self.several["MulticlassRecall"].tp.tolist()),
    "set": lambda self, *_: setattr(self.f1, "tp", torch.ones(1).long()),
    "threshold": sets_a_threshold,
    "append": lambda self, output, target: (
        self.auroc.preds.append(output.softmax(1)) or self.auroc.target.append(target.flip(0))
    ),
    "value": lambda self, *it: self.seen.append(float(self.f1(*it))),
    "shared object": lambda self, *_: self.settings.update(scale=self.settings["scale"] + 1),
}


class Scaled(tm.SumMetric):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def update(self, output, target):
        super().update(output.sum() * self.settings["scale"])


class Latest(tm.Metric):
    """Its `forward` gives another state than its `update` would."""

    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("value", torch.tensor(0.0), "sum")

    def update(self, output, target):
        self.value = output.sum()

    def compute(self):
        return self.value


class Touching(Module):
    def __init__(self, touch):
        super().__init__(None)
        self.touch, self.seen, self.settings = touch, [], {"scale": 1}
        self.binary, self.scaled = tm.Accuracy("binary"), Scaled(self.settings)
        self.latest, self.primed = Latest(), tm.SumMetric()
        self.drawn = tm.BootStrapper(tm.MeanMetric())
        self.f1.persistent(True)

    def on_validation_epoch_start(self):
        self.primed.sum_value += 100

    def validation_step(self, batch, index):
        as_usual(self, output := self.net(batch[0]), target := batch[1])
        self.binary.update(output[:, 0].sigmoid(), target == 0)
        self.scaled.update(output, target)
        self.latest(output, target)
        self.primed.update(output.sum())
        self.drawn.update(output[:, 0] + torch.rand(()))
        self.log_dict({it: getattr(self, it) for it in ("binary", "scaled", "latest", "primed")})
        if index in (1, 3):
            self.touch(self, output, target)

    def on_validation_end(self):
        self.seen.append(float(self.drawn.compute()["mean"]))


@pytest.mark.parametrize("touch", TOUCHES)
def test_a_step_that_reads_or_sets_a_state_sees_what_it_would_without_the_callback(touch):
    def run(*callbacks):
        quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer, module = (
            lightning.Trainer(callbacks=[*callbacks], **quiet),
            Touching(TOUCHES[touch]),
        )
        logged = [trainer.validate(module, loader(), verbose=False) for _ in range(2)]
        assert type(module.f1) is type(tm.F1Score(**THREE))
        return (logged, module.seen), module.where.thread

    (ours, thread), (expected, _) = run(AsyncMetrics()), run()
    assert ours == expected
    assert thread != "MainThread" or touch == "state_dict"


def test_logging_and_walking_the_modules_leave_the_metrics_in_the_background(tmp_path):
    def step(self, output, target):
        as_usual(self, output.to(self.f1.device), target)
        assert len(list(self.parameters())) == 2
        away.append([it.name for it in callback._takeover._deferred if it.is_in_background])

    away, callback = [], AsyncMetrics()
    fit(tmp_path, step, callback)
    assert away == [["f1", "auroc", "where", "several"]] * 12


def test_it_says_when_there_is_nothing_to_take_over(tmp_path):
    with pytest.warns(EvalkitWarning, match="found no metric to run in the background"):
        fit(tmp_path, lambda self, *it: self.log("f1", self.f1(*it)), AsyncMetrics())
    with pytest.raises(InputError, match="do not apply"):
        AsyncMetrics(prog_bar=True)


@pytest.mark.filterwarnings("error::evalkit.EvalkitWarning")
def test_a_metric_that_lightning_computes_counts_as_taken_over(tmp_path):
    def step(self, output, target):
        self.f1.update(output, target)
        self.log("f1", self.f1)

    assert fit(tmp_path, step, AsyncMetrics())[1].f1.count() == 2


def test_an_earlier_callback_sees_the_metrics_state(tmp_path):
    class Reading(lightning.Callback):
        def on_validation_epoch_end(self, trainer, module):
            seen.append(len(torch.cat(module.auroc.target)))

    seen = []
    fit(tmp_path, lambda self, *it: self.auroc.update(*it), Reading(), AsyncMetrics())
    assert seen == [16, 40, 40]


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_each_loaders_results_hold_only_its_own_scores(stage):
    class Echo(lightning.LightningModule):
        def validation_step(self, batch, index, dataloader_idx):
            return batch

        test_step = validation_step

    trainer = lightning.Trainer(callbacks=[AsyncMetrics({"it": tm.MeanMetric()})], logger=False)
    results = getattr(trainer, stage)(Echo(), [DataLoader([1.0]), DataLoader([2.0])])
    assert results == [{"it/dataloader_idx_0": 1}, {"it/dataloader_idx_1": 2}]


def test_an_error_in_a_metric_that_was_taken_over_names_it(tmp_path):
    with pytest.raises(BackgroundError, match=r"'f1' failed on batch \d"):
        fit(
            tmp_path,
            lambda self, output, target: self.f1.update(output, target[1:]),
            AsyncMetrics(),
        )


@pytest.mark.parametrize("shown", [True, "it/accuracy"])
def test_scores_in_the_progress_bar(tmp_path, shown):
    callback = AsyncMetrics({"it": Classification(3)}, prog_bar=shown)
    module, logged = fit(tmp_path, lambda self, *pair: pair, callback)
    bar = module.trainer.progress_bar_metrics
    assert bar["it/accuracy"] == pytest.approx(callback.scores["it"]["accuracy"])
    assert ("it/f1" in bar) == (shown is True)
    assert logged["validation_time/predict"].count() == 2


def test_metrics_and_logging_are_not_billed_to_the_model(tmp_path):
    class Slow(tm.SumMetric):
        def update(self, output, target):
            time.sleep(0.03)

        def compute(self):
            time.sleep(0.1)
            return super().compute()

    def step(self, output, target):
        self.slow = getattr(self, "slow", None) or Slow()
        self.slow.update(output, target)
        self.log("slow", self.slow, metric_attribute="slow")

    _, expected = fit(tmp_path, step)
    _, logged = fit(tmp_path, step, callback := ProfileValidation())
    pandas.testing.assert_frame_equal(without_timings(logged), expected)
    timings = logged.dropna(subset="validation_time/total")
    assert timings.step.tolist() == expected.step.tolist() and len(callback.profiles) == 2
    assert timings["validation_time/share_of_training"].between(0, 1).all()
    seconds = callback.profiles[-1].seconds
    assert seconds["accumulate"] > 0.1 > seconds["predict"] and seconds["compute"] > 0.07
    assert callback.profiles[-1].batches().samples.tolist() == [8] * 5


def test_under_ddp_rank_zero_has_every_lane_and_the_scores_stay(tmp_path):
    job = """
        import lightning, torch, torchmetrics
        from evalkit.integrations.lightning import AsyncMetrics, ProfileValidation

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.total = torch.nn.PReLU(), torchmetrics.SumMetric()

            def validation_step(self, batch):
                self.total(self.net(batch))
                self.log("total", self.total)

        for callback in (ProfileValidation(), AsyncMetrics()):
            trainer = lightning.Trainer(callbacks=[callback], accelerator="cpu", devices=2,
                                        logger=False, enable_progress_bar=False)
            loader = torch.utils.data.DataLoader(torch.arange(8.0), 2)
            assert trainer.validate(Module(), loader, verbose=False) == [{"total": 28}]
            lanes = set(callback.profiles[-1].spans().lane)
            assert trainer.global_rank or {"rank 0", "rank 1"} <= lanes, lanes
    """
    ran = python(script(tmp_path, job), cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr


def test_a_step_that_calls_its_own_module_leaves_its_metrics_in_the_background():
    class Calling(Module):
        def forward(self, inputs):
            return self.net(inputs)

        def validation_step(self, batch):
            self.where.update(self(batch[0]), batch[1])

    trainer = lightning.Trainer(callbacks=[AsyncMetrics()], logger=False, accelerator="cpu")
    trainer.validate(module := Calling(None), loader(), verbose=False)
    assert module.where.thread.startswith("worker")
