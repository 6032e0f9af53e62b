"""`ProfileValidation()` and `AsyncMetrics()`, on modules that know nothing of evalkit."""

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


@pytest.mark.slow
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
