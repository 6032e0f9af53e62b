"""Each form of loader, step and metric gives what Lightning and torchmetrics give by themselves."""

import logging
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from helpers import Ordered
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall

import evalkit
from evalkit.integrations.lightning import AsyncMetrics

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer(*callbacks, ranks=1, **options):
    quiet = ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"]
    options |= dict.fromkeys(quiet, False) | {"strategy": "ddp" if ranks > 1 else "auto"}
    return pl.Trainer(callbacks=list(callbacks), accelerator="cpu", devices=ranks, **options)


def on_two_ranks(job):
    def quietly(rank):
        warnings.simplefilter("ignore")
        logging.disable()
        return job()

    first, second = evalkit.launch(quietly, devices=["cpu"] * 2)
    assert first == second
    return first


def numbers(count):
    return DataLoader(range(1, count + 1), 2)


class Stream(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(1 + worker.id, 11, 2))

    def __len__(self):
        return 10


FORMS = {
    "one": lambda: numbers(5),
    "list of one": lambda: [numbers(5)],
    "tuple": lambda: (numbers(5), numbers(1)),
    "dict": lambda: {"a": numbers(5), "b": numbers(2)},
    "nested": lambda: {"a": [numbers(5), numbers(3)], "b": {"c": numbers(2)}},
    "numbers": lambda: [1, 2, 3],
    "generator": lambda: (batch for batch in numbers(1)),
    "prefetched": lambda: evalkit.prefetch(numbers(5)),
    "sharded": lambda: evalkit.shard(numbers(5)),
    **{
        mode: lambda mode=mode: CombinedLoader({"a": numbers(9), "b": numbers(5)}, mode)
        for mode in ("sequential", "min_size", "max_size", "max_size_cycle")
    },
}


class Summing(pl.LightningModule):
    def __init__(self, inline=False):
        super().__init__()
        self.inline = inline

    def validation_step(self, batch, index, dataloader_idx=0):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        total = sum(torch.as_tensor(part).sum() for part in parts if part is not None).float()
        if self.inline:
            self.log("sum", total, reduce_fx="sum", batch_size=1)
        return total

    test_step = validation_step


def logged(module, loaders, *callbacks, ranks=1, stage="validate"):
    results = getattr(trainer(*callbacks, ranks=ranks), stage)(module, loaders, verbose=False)
    return {name: value for result in results for name, value in result.items()}


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_form_of_loader(ranks):
    def job():
        return {
            (form, stage): logged(
                Summing(), make(), AsyncMetrics({"sum": tm.SumMetric()}), ranks=ranks, stage=stage
            )
            for form, make in FORMS.items()
            for stage in ("validate", "test")
        }

    ours = job() if ranks == 1 else on_two_ranks(job)
    assert ours == {key: logged(Summing(inline=True), FORMS[key[0]]()) for key in ours}


def test_a_stream_whose_workers_end_in_short_batches_is_scored_whole_on_one_device():
    loader = DataLoader(Stream(), 4, num_workers=2)
    assert logged(Summing(), loader, AsyncMetrics({"sum": tm.SumMetric()})) == {"sum": 55}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("arguments", [None, lambda outputs, _: outputs[:1]])
def test_a_step_that_returns_none_skips_its_batch(arguments, ranks):
    class Picky(pl.LightningModule):
        def validation_step(self, batch, index, dataloader_idx):
            return None if dataloader_idx or batch.item() in (0, 2, 5) else batch

    def job():
        callback = AsyncMetrics({"order": Ordered()}, arguments=arguments, max_bytes=1)
        logged(Picky(), [DataLoader(range(8))] * 2, callback, ranks=ranks)
        return callback.scores

    assert (job() if ranks == 1 else on_two_ranks(job)) == {
        "order/dataloader_idx_0": [1, 3, 4, 6, 7]
    }


def test_a_step_that_never_returns_anything_is_an_error():
    class Silent(pl.LightningModule):
        def validation_step(self, batch):
            pass

    with pytest.raises(evalkit.InputError, match=r"return \(output, target\)"):
        logged(Silent(), numbers(3), AsyncMetrics({"order": Ordered()}))


class Collecting(pl.LightningModule):
    """Logs, collects and updates by itself, with a collective in each step."""

    def __init__(self):
        super().__init__()
        self.seen, self.mean = [], tm.MeanMetric()

    def validation_step(self, batch):
        self.seen.append(batch)
        self.mean.update(batch)
        self.log("own", batch.double().mean(), sync_dist=True, batch_size=len(batch))
        self.log("mean", self.mean)
        torch.distributed.barrier()
        return batch

    def on_validation_epoch_end(self):
        self.everything = [None, None]
        torch.distributed.all_gather_object(self.everything, [it.tolist() for it in self.seen])


def test_under_ddp_the_step_gets_no_batch_that_it_would_not_get_without_the_callback():
    class Lengths(torch.utils.data.Sampler):
        def __iter__(self):
            return iter([[0], [1, 2], [3, 4, 5, 6]])

        def __len__(self):
            return 3

    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(7))

    def run(loader, *callbacks):
        scores = logged(module := Collecting(), loader, *callbacks, ranks=2)
        return scores.pop("sum", None), scores, module.everything

    def job():
        alike = DataLoader(range(6), 2), DataLoader(range(7), 1), DataLoader(range(7), 3)
        for loader in (*alike, DataLoader(Numbers(), 3), evalkit.prefetch(DataLoader(range(7), 3))):
            total, *ours = run(loader, AsyncMetrics({"sum": tm.SumMetric()}))
            assert ours == [*run(loader)[1:]] and total == sum(loader.dataset)
        for loader in (DataLoader(range(7), 2), DataLoader(range(7), batch_sampler=Lengths())):
            total, scores, seen = run(loader, AsyncMetrics({"sum": tm.SumMetric()}))
            assert (total, scores) == (21, {"own": 3, "mean": 3})
            assert sorted(it for own in seen for batch in own for it in batch) == [*range(7)]

    on_two_ranks(job)


def test_under_ddp_gathering_what_was_collected_works_or_says_why_not():
    class Gathering(Collecting):
        def on_validation_epoch_end(self):
            self.log("all", self.all_gather(torch.cat(self.seen)).sum().float())

    def job():
        callback = AsyncMetrics({"sum": tm.SumMetric()})
        assert logged(Gathering(), DataLoader(range(6), 2), callback, ranks=2)["all"] == 15
        with pytest.raises(evalkit.InputError, match="all_gather_object"):
            logged(Gathering(), DataLoader(range(7), 2), callback, ranks=2)

    on_two_ranks(job)


def test_the_metrics_follow_what_is_trained():
    class Learning(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.loss = torch.nn.PReLU()

        def training_step(self, batch):
            return self.loss(-batch.float()).sum()

        def validation_step(self, batch):
            self.log("own", self.loss(-batch.float()).mean())
            return -batch.float()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Learning()
    fitting = trainer(AsyncMetrics({"ours": evalkit.metrics.Mean(module.loss)}), max_epochs=3)
    fitting.fit(module, numbers(2), numbers(2))
    assert fitting.callback_metrics["ours"] == pytest.approx(fitting.callback_metrics["own"])


def by_class():
    return tm.ClasswiseWrapper(MulticlassRecall(2, average=None), labels=["cat", "dog"])


@pytest.mark.parametrize("in_a_dict", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tm.MetricCollection([MulticlassAccuracy(2), MulticlassRecall(2)], prefix="val_"),
        lambda: tm.MetricCollection({"a": MulticlassAccuracy(2), "b": by_class()}, postfix="/val"),
        lambda: tm.MetricCollection({"a": by_class(), "b": by_class()}, prefix="val_"),
    ],
)
def test_scores_have_the_names_that_torchmetrics_gives_them(make, in_a_dict):
    class Echo(pl.LightningModule):
        def validation_step(self, batch):
            return batch

    batch = torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1])
    expected = {name: value.item() for name, value in make()(*batch).items()}
    callback = AsyncMetrics({"all": make()} if in_a_dict else make())
    assert logged(Echo(), DataLoader([batch], None), callback).items() >= expected.items()


def test_the_best_score_comes_from_the_epochs_and_not_from_the_sanity_check():
    class Worsening(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.scores, self.layer = iter([1.0, 0.75, 0.5]), torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer.weight.sum()

        def validation_step(self, batch):
            return next(self.scores)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    fitting = trainer(AsyncMetrics({"m": tm.MinMaxMetric(tm.MeanMetric())}), max_epochs=2)
    fitting.fit(Worsening(), numbers(1), numbers(1))
    assert (fitting.callback_metrics["m/raw"], fitting.callback_metrics["m/max"]) == (0.5, 0.75)
