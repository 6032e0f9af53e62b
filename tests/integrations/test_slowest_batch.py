"""One known batch is slow. The profile names it as its framework does, and gives its time."""

import lightning
import pytest
import torch
import torchmetrics
import transformers
import work
from ignite.engine import Engine
from pytest import approx
from torch.utils.data import DataLoader, Dataset, IterableDataset
from unit.conftest import sampled_clock  # noqa: F401

import evalkit
from evalkit.base.system import gil
from evalkit.integrations.lightning import AsyncMetrics, ProfileValidation
from evalkit.recording.instruments.sampler import Sampler

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("sampled_clock")]
SLOW, HOOKS, LAST = 0.5, 2.0, 5


@pytest.fixture(autouse=True)
def only_the_fake_clock_takes_samples(monkeypatch):
    monkeypatch.setattr(Sampler, "_sample_until_stopped", lambda self: None)
    monkeypatch.setattr(gil, "is_held_by", lambda *_: False)


def reach(job, place, batch):
    work.takes(SLOW if (place, int(batch)) == job.slow else 0.001)


class Job(lightning.LightningModule):
    """Each batch is one sample, which holds its own index."""

    def __init__(self, place, batch):
        super().__init__()
        self.net, self.slow, self.mean = (
            torch.nn.Linear(1, 1),
            (place, batch),
            torchmetrics.MeanMetric(),
        )

    def decode(self, batch):
        reach(self, "method", batch)

    def forward(self, x, labels=None):
        reach(self, "model", x)
        return {"loss": self.net(x).mean()}

    def training_step(self, batch):
        return self.net(batch).mean()

    def validation_step(self, batch, batch_idx=0, dataloader_idx=0):
        reach(self, "step", batch["x"])
        self.mean.update(self(batch["x"])["loss"])
        reach(self, "metric", batch["x"])
        self.decode(batch["x"])

    test_step = validation_step

    def on_validation_epoch_start(self):
        self.prepare()

    def prepare(self):
        work.takes(HOOKS)

    on_validation_epoch_end = on_test_epoch_start = on_test_epoch_end = on_validation_epoch_start

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Samples(Dataset):
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return LAST + 1

    def __getitem__(self, at):
        reach(self.job, "data", at)
        return {"x": torch.tensor([float(at)]), "labels": torch.zeros(1)}


class Stream(IterableDataset):
    def __init__(self, job, length=LAST + 1):
        self.samples, self.length = Samples(job), length

    def __iter__(self):
        return (self.samples[at] for at in range(self.length))


def stream(*arguments):
    return DataLoader(Stream(*arguments))


def trainer(**options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options)


@torch.no_grad()
def loop(job, batches):
    work.takes(HOOKS)
    for batch in batches:
        job.validation_step(batch)
    work.takes(HOOKS)


@torch.no_grad()
def with_ignite(job):
    Engine(lambda _, batch: job.validation_step(batch)).run(DataLoader(Samples(job)))


def with_transformers(job, folder):
    options = {"per_device_eval_batch_size": 1, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], **options)
    transformers.Trainer(job, arguments).evaluate(Samples(job))


RUNS = {
    "validate": lambda job: trainer().validate(job, DataLoader(Samples(job))),
    "a stream": lambda job: trainer().validate(job, stream(job)),
    "two loaders": lambda job: trainer().test(job, [DataLoader(Samples(job)) for _ in "ab"]),
    "a stream with a limit": lambda job: trainer(limit_val_batches=LAST + 1).validate(
        job, stream(job, 9)
    ),
    "two streams": lambda job: trainer().test(job, [stream(job), stream(job)]),
    "two streams with a limit": lambda job: trainer(limit_test_batches=LAST + 1).test(
        job, [stream(job, 9), stream(job, 9)]
    ),
    "ignite": with_ignite,
    "a loop": lambda job: loop(job, DataLoader(Samples(job))),
    "a generator": lambda job: loop(job, (it for it in Stream(job))),
}
CASES = [
    ("data", 0),
    ("data", 3),
    ("data", LAST),
    ("step", 3),
    ("model", 3),
    ("metric", LAST),
    ("method", LAST),
]


def check(profile, place, batch):
    for _, table in profile.batches().groupby("validation"):
        wanted = [SLOW if it == batch else 0 for it in range(LAST + 1)]
        assert table.batch.tolist() == list(range(LAST + 1))
        assert table.seconds.tolist() == approx(wanted, abs=0.03)
        phase = {"model": "predict", "method": "predict", "metric": "accumulate"}.get(place, "data")
        assert table[phase].tolist() == approx(wanted, abs=0.03)
    assert len(profile.batches())


@pytest.mark.parametrize(("place", "batch"), CASES)
@pytest.mark.parametrize("name", RUNS)
def test_only_the_slow_batch_is_slow(name, place, batch):
    job = Job(place, batch)
    with evalkit.profiling() as profile:
        RUNS[name](job)
    check(profile, place, batch)


@pytest.mark.parametrize(("place", "batch"), [*CASES[:3], ("model", LAST)])
def test_under_trainer_whose_loader_reads_ahead(place, batch, tmp_path):
    job = Job(place, batch)
    with evalkit.profiling() as profile:
        with_transformers(job, tmp_path)
    check(profile, place, batch)


@pytest.mark.parametrize(("place", "batch"), [("data", 3), ("model", 0), ("metric", LAST)])
@pytest.mark.parametrize("in_the_background", [False, True])
def test_with_the_callbacks(place, batch, in_the_background):
    job, callback = Job(place, batch), ProfileValidation()
    callbacks = [callback, AsyncMetrics()] if in_the_background else [callback]
    trainer(callbacks=callbacks).fit(job, DataLoader(torch.ones(4, 1)), DataLoader(Samples(job)))
    assert len(callback.profiles) == 2
    check(callback.profiles[1], place, batch)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_the_page_names_the_epoch_and_the_loader(sanity_steps, tmp_path):
    class LateJob(Job):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            is_slow = (self.current_epoch, dataloader_idx, batch_idx) == (1, 1, 4)
            super().validation_step(batch)
            work.takes(SLOW if is_slow else 0)

    job = LateJob("", 0)
    with evalkit.profiling() as profile:
        loaders = [DataLoader(Samples(job)) for _ in "ab"]
        trainer(num_sanity_val_steps=sanity_steps).fit(job, DataLoader(torch.ones(4, 1)), loaders)
    assert not any("sanity" in it.fix for it in profile.findings)
    table = profile.batches()
    slowest = table.loc[table.seconds.idxmax()]
    assert (slowest.during, slowest.batch) == ("epoch 1, dataloader 1", 4)
    assert table.during[0] == f"{'sanity check' if sanity_steps else 'epoch 0'}, dataloader 0"
    profile.to_html(tmp_path / "r.html")
    named = f"slowest is batch 4 of pass {3 + sanity_steps} (epoch 1, dataloader 1), at 0.5"
    assert named in (tmp_path / "r.html").read_text()
