import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from helpers import TESTS, Total, python, script
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from evalkit import BackgroundError
from evalkit.integrations.lightning import AsyncMetrics
from evalkit.timing.recorder import Active

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


class Regressor(pl.LightningModule):
    def __init__(self, inline, monitor="error"):
        super().__init__()
        self.inline, self.monitor, self.layer = inline, monitor, torch.nn.Linear(1, 1)
        self.errors = torch.nn.ModuleList(torchmetrics.MeanSquaredError() for _ in range(2))
        self.history = []

    def training_step(self, batch):
        return (self.layer(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, index, dataloader_idx=0):
        output = self.layer(batch[0])
        if self.inline:
            self.errors[dataloader_idx].update(output, batch[1])
            self.log("error", self.errors[dataloader_idx])
        return output, batch[1]

    test_step = validation_step

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.history.append(
                ({k: float(v) for k, v in self.trainer.callback_metrics.items()}, rate)
            )

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=0)
        return {
            "optimizer": optimiser,
            "lr_scheduler": {"scheduler": plateau, "monitor": self.monitor},
        }


def line(slope):
    inputs = torch.linspace(-2, 2, 18)[:, None]
    return DataLoader(TensorDataset(inputs, slope * inputs), 4)


@pytest.mark.parametrize(
    ("strategy", "loaders", "interval"),
    [("serial", 1, 1.0), ("thread", 2, 0.5), ("process", 1, 0.5)],
)
def test_checkpoints_stopping_and_scheduling_are_as_with_inline_metrics(
    tmp_path, strategy, loaders, interval
):
    monitor = "error" + "/dataloader_idx_1" * (loaders > 1)

    def fit(*extra):
        torch.manual_seed(0)
        model, best = (
            Regressor(not extra, monitor),
            ModelCheckpoint(tmp_path / str(len(extra)), monitor=monitor),
        )
        callbacks = [best, EarlyStopping(monitor, patience=5), *extra]
        trainer = pl.Trainer(
            max_epochs=30, val_check_interval=interval, callbacks=callbacks, **QUIET
        )
        trainer.fit(
            model, line(3), [line(1), line(2)][-loaders:]
        )  # it learns its way past the best
        return model.history, Path(best.best_model_path).name, trainer.current_epoch

    callback = AsyncMetrics(
        {"error": torchmetrics.MeanSquaredError()}, strategy=strategy, workers=2
    )
    (expected, *chosen), (history, *ours) = fit(), fit(callback)
    assert ours == chosen and chosen[1] < 30 and expected[-1][1] < 0.05
    for (scores, rate), (inline, inline_rate) in zip(history, expected, strict=True):
        assert scores == pytest.approx(inline, rel=1e-5) and rate == inline_rate
    assert len(callback.profiles) == len(history)
    spans = callback.profiles[0].spans().query("source == 'explicit'")
    assert (
        len(spans.query("phase == 'predict'"))
        == len(spans.query("phase == 'accumulate' and name == 'error'"))
        == 5 * loaders
    )


def test_the_test_loop_and_a_failing_metric():
    def rows(outputs, batch):
        return len(batch[0])

    callback = AsyncMetrics({"rows": Total()}, arguments=rows)
    trainer = pl.Trainer(callbacks=[callback], enable_checkpointing=False, **QUIET)
    assert trainer.test(Regressor(False), line(1), verbose=False) == [{"rows": 18}]
    bad = Total(lambda count: 1 / (count - 2))  # fails on the last batch alone, which has 2 rows
    trainer.callbacks = [AsyncMetrics({"bad": bad}, arguments=rows)]
    with pytest.raises(BackgroundError, match="'bad' failed on batch 4: ZeroDivisionError"):
        trainer.test(Regressor(False), line(1), verbose=False)
    assert Active.recorders == ()


def test_the_score_is_exact_under_ddp(tmp_path):
    source = """
        import json, helpers, torch, lightning.pytorch as pl
        from evalkit.integrations.lightning import AsyncMetrics
        from evalkit.metrics import Classification, PerBatch
        class Echo(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.norm = torch.nn.BatchNorm1d(1)
            def training_step(self, batch): return self.norm(torch.rand(4, 1)).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
            def validation_step(self, batch, index, dataloader_idx): return batch
        def loader(count):
            return torch.utils.data.DataLoader([(int(n >= 3), 1) for n in range(count)])
        callback = AsyncMetrics({"val": Classification(2), "n": PerBatch(lambda o, t: len(t), sum)})
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2,
                             callbacks=[callback], logger=False, enable_checkpointing=False)
        trainer.fit(Echo(), loader(4), [loader(13), loader(1)])
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        open(f"scores{trainer.global_rank}", "w").write(json.dumps(scores))
        trainer.strategy.barrier()
        helpers.end_rank()
    """
    done = python(script(tmp_path, source), cwd=tmp_path, PYTHONPATH=TESTS, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        scores = json.loads((tmp_path / f"scores{rank}").read_text())
        assert scores["val/accuracy/dataloader_idx_0"] == pytest.approx(10 / 13)
        assert (scores["n/dataloader_idx_0"], scores["n/dataloader_idx_1"]) == (13, 1)
