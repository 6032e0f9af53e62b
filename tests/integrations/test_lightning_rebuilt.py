"""Lightning makes a loader anew to predict, and to give each rank its share."""

import json

import lightning
import pytest
from helpers import script, torchrun
from torch.utils.data import DataLoader

from evalkit import Settings

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}

JOB = f"""
import json, pathlib, lightning, evalkit
from helpers import end_rank
from torch.utils.data import DataLoader

class Module(lightning.LightningModule):
    seen = []

    def val_dataloader(self):
        return evalkit.Settings(batch_size=3, sort_by=int).rebuild(DataLoader(range(10), 2))

    def validation_step(self, batch):
        self.seen.append(batch.tolist())

trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, **{QUIET})
trainer.validate(Module(), verbose=False)
pathlib.Path(f"{{trainer.global_rank}}.json").write_text(json.dumps(Module.seen))
end_rank()
"""


class Module(lightning.LightningModule):
    def predict_step(self, batch):
        return batch.tolist()


def test_predict_gets_every_sample_in_the_new_batches():
    loader = Settings(batch_size=3).rebuild(DataLoader(range(7), 2, drop_last=True))
    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    assert trainer.predict(Module(), loader) == [[0, 1, 2], [3, 4, 5], [6]]


def test_each_rank_gets_its_share_in_the_new_batches(tmp_path):
    ran = torchrun(script(tmp_path, JOB), 2)
    assert ran.returncode == 0, ran.stderr
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert seen == [[[8, 6, 4], [2, 0]], [[9, 7, 5], [3, 1]]]
