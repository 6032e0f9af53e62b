"""However the data is split, each sample is scored once, or there is an error that says why."""

import itertools
import logging
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import evalkit
from evalkit import AsyncEvaluator, EvalkitError, evaluate, launch, shard
from evalkit.metrics import PerBatch


def ids(_, target):
    return target.tolist()


def joined(batches):
    return sorted(itertools.chain(*batches))


METRICS = {"ids": PerBatch(ids, joined)}


def pairs(numbers):
    return [(float(number), number) for number in numbers]


def own(count):
    return range(dist.get_rank(), count, dist.get_world_size())


class Augmented(data.Dataset):
    """Nothing in its attributes lists the samples."""

    def __init__(self, count, noise, first=0, step=1):
        self.count, self.noise, self.first, self.step = count, noise, first, step

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.noise(), self.first + index * self.step


class AsksForItsRank(data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return len(own(self.count))

    def __getitem__(self, index):
        return 0.0, own(self.count)[index]


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(
            pairs(self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)
        )


class SizedStream(Stream):
    def __len__(self):
        return len(self.numbers)


class Opaque:
    def __init__(self, loader):
        self.loader, self.sampler, self.batch_sampler = loader, loader.sampler, loader.batch_sampler

    def __iter__(self):
        return iter(self.loader)


class Repeating(DataLoader):
    """Keeps its workers from epoch to epoch, through a sampler that has no end."""

    class Forever:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        object.__setattr__(self, "batch_sampler", self.Forever(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


def rarely():
    """An augmentation that changes one load, on one rank."""
    loads = itertools.count(dist.get_rank())
    return lambda: float(next(loads) == 0)


def padded(count):
    ranks = dist.get_world_size()
    return [index % count for index in range(dist.get_rank(), -(-count // ranks) * ranks, ranks)]


def prepared(loader, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)).prepare(
        loader
    )


def loader(count, size, **options):
    return DataLoader(pairs(range(count)), size, **options)


def with_sampler(count, size, **options):
    return loader(count, size, sampler=DistributedSampler(range(count), **options))


# These can always be scored, whatever `presharded` says.
EXACT = {
    "plain": loader,
    "shuffled": lambda n, size: loader(n, size, shuffle=True),
    "shuffled by hand": lambda n, size: loader(n, size, sampler=random.sample(range(n), n)),
    "strided sampler": lambda n, size: loader(n, size, sampler=own(n)),
    "padded sampler": lambda n, size: loader(n, size, sampler=padded(n)),
    "DistributedSampler": with_sampler,
    "dropping DistributedSampler": lambda n, size: with_sampler(n, size, drop_last=True),
    "batches of indices": lambda n, size: DataLoader(
        data.TensorDataset(torch.arange(n), torch.arange(n)),
        batch_size=None,
        sampler=data.BatchSampler(padded(n), size, drop_last=False),
    ),
    "Subset": lambda n, size: DataLoader(Subset(pairs(range(n)), padded(n)), size),
    "list": lambda n, size: list(loader(n, size)),
    "seeded augmentation": lambda n, size: DataLoader(Augmented(n, random.random), size),
    "private augmentation": lambda n, size: DataLoader(
        Augmented(n, np.random.default_rng().random), size, shuffle=True
    ),
    "rare augmentation": lambda n, size: DataLoader(Augmented(n, rarely()), size),
    "repeating": lambda n, size: Repeating(pairs(range(n)), size, sampler=padded(n)),
    "prefetched": lambda n, size: evalkit.prefetch(with_sampler(n, size)),
    "accelerate": lambda n, size: prepared(loader(n, size, shuffle=True)),
    "accelerate, split": lambda n, size: prepared(loader(n, size * 6), split_batches=True),
    "accelerate, dispatched": lambda n, size: prepared(DataLoader(Stream(range(n)), size)),
    "accelerate, stream": lambda n, size: prepared(
        DataLoader(Stream(range(n)), size), dispatch_batches=False
    ),
}
# These can be scored if `presharded` is true to the data.
WHOLE = {
    "stream": lambda n, size: DataLoader(Stream(range(n)), size),
    "stream with workers": lambda n, size: DataLoader(SizedStream(range(n)), size, num_workers=2),
}
SPLIT = {
    "own dataset": lambda n, size: DataLoader(pairs(own(n)), size),
    "own list": lambda n, size: list(DataLoader(pairs(own(n)), size)),
    "own formula": lambda n, size: DataLoader(
        Augmented(len(own(n)), np.random.default_rng().random, own(n).start, own(n).step), size
    ),
    "asks for its rank": lambda n, size: DataLoader(AsksForItsRank(n), size),
    "own stream": lambda n, size: DataLoader(Stream(own(n)), size),
}
DOUBTFUL = {
    "hidden sampler": lambda n, size: Opaque(with_sampler(n, size)),
    "padded stream": lambda n, size: DataLoader(Stream(padded(n + 20)), size),
    "shuffled stream": lambda n, size: DataLoader(
        Stream(random.sample(range(n + 20), n + 20)), size
    ),
}
LOADERS = EXACT | WHOLE | SPLIT | DOUBTFUL


def by_evaluate(batches, presharded):
    return evaluate(abs, batches, METRICS, distributed=True, presharded=presharded).metrics["ids"]


def by_shard(batches, presharded):
    with AsyncEvaluator(METRICS, strategy="serial", distributed=True) as pool:
        for batch in shard(batches, presharded=presharded):
            pool.update(*batch)
        return pool.compute()["ids"]


def by_ignite(batches, presharded):
    from ignite.engine import Engine

    from evalkit.integrations.ignite import attach

    engine = Engine(lambda _, batch: batch)
    attachment = attach(engine, METRICS, distributed=True, presharded=presharded, strategy="serial")
    try:
        return engine.run(batches, max_epochs=2).metrics["ids"]
    finally:
        attachment.close()


def by_lightning(batches, presharded):
    import lightning.pytorch as pl

    from evalkit.integrations.lightning import AsyncMetrics

    class Echo(pl.LightningModule):
        def validation_step(self, batch):
            return batch

    callback = AsyncMetrics(METRICS, presharded=presharded, strategy="serial")
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    count = dist.get_world_size()
    ranks = {"accelerator": "cpu", "strategy": "ddp" if count > 1 else "auto", "devices": count}
    if isinstance(batches, list):  # Lightning would take it for a list of loaders
        batches = DataLoader(batches, batch_size=None)
    pl.Trainer(callbacks=[callback], **ranks, **quiet).validate(Echo(), batches, verbose=False)
    return callback.scores["ids"]


LOOPS = {loop.__name__: loop for loop in (by_evaluate, by_shard, by_ignite, by_lightning)}


class Case(NamedTuple):
    loader: str
    loop: str
    presharded: bool
    samples: int
    size: int


def outcomes(cases, ranks):
    def job(rank):
        warnings.simplefilter("ignore")
        logging.disable()
        found = []
        for case in cases:
            random.seed(rank.index), torch.manual_seed(rank.index)
            try:
                batches = LOADERS[case.loader](case.samples, case.size)
                found.append(LOOPS[case.loop](batches, case.presharded))
            except EvalkitError as error:
                found.append(str(error))
            dist.barrier()
        return found

    return zip(*launch(job, devices=["cpu"] * ranks), strict=True)


def fault(case, on_each_rank, ranks):
    count = case.samples + 20 * case.loader.endswith(("padded stream", "shuffled stream"))
    if all(outcome == list(range(count)) for outcome in on_each_rank):
        return None
    truthful = case.loader in (SPLIT if case.presharded else WHOLE)
    may_refuse = ranks > 1 and case.loader not in EXACT and not truthful
    refused = all(isinstance(outcome, str) and "presharded" in outcome for outcome in on_each_rank)
    return None if may_refuse and refused else (case, on_each_rank)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_is_scored_once_or_the_error_names_presharded(ranks):
    draw = random.Random(ranks).choice
    kinds = itertools.product(LOADERS, LOOPS, (False, True))
    cases = [Case(*kind, draw([3, 4, 6, 10, 11, 13]), draw([1, 2, 4])) for kind in kinds]
    cases = cases if ranks == 2 else random.Random(0).sample(cases, 70)
    faults = map(fault, cases, outcomes(cases, ranks), itertools.repeat(ranks))
    assert not (found := list(filter(None, faults))), "\n".join(map(str, found))


def test_the_cases_that_were_once_wrong():
    cases = [
        Case("strided sampler", "by_evaluate", False, 100, 8),
        Case("Subset", "by_evaluate", False, 100, 8),
        *(
            Case("accelerate", "by_evaluate", it, n, 4)
            for it in (False, True)
            for n in (1, 11, 203)
        ),
        Case("plain", "by_evaluate", True, 11, 4),
        Case("DistributedSampler", "by_evaluate", True, 11, 4),
        Case("stream with workers", "by_lightning", False, 10, 4),
    ]
    assert list(outcomes(cases, 2)) == [(list(range(case.samples)),) * 2 for case in cases]


def test_equal_labels_do_not_hide_different_inputs(tmp_path):
    from PIL import Image

    class Files(data.Dataset):
        def __init__(self, load):
            self.names, self.load = list(own(8)), load

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.load(self.names[index]), index

    def job(rank):
        rows = np.memmap(tmp_path / str(rank.index), "i8", "w+", shape=(8, 1))
        rows[:, 0] = range(8)
        loads = [
            lambda n: Image.new("L", (2, 2), n),
            rows.__getitem__,
            lambda n: n + random.random(),
        ]
        for load, options in itertools.product(loads, [{}, {"num_workers": 1}]):
            batches = DataLoader(Files(load), collate_fn=lambda _: (0, torch.ones(1)), **options)
            assert len(by_evaluate(batches, presharded=True)) == 8
            with pytest.raises(EvalkitError, match="hold different data"):
                evaluate(abs, batches, METRICS, distributed=True, prefetch=1)
        return True

    assert all(launch(job, devices=["cpu"] * 2))


def test_a_sampler_that_repeats_on_purpose_is_followed():
    def job(rank):
        return by_evaluate(loader(4, 2, sampler=[*own(4)] * 3), presharded=False)

    assert launch(job, devices=["cpu"] * 2) == [sorted([*range(4)] * 3)] * 2


def test_datasets_that_cannot_be_compared_are_not_taken_to_be_one():
    def job(rank):
        noise = Augmented(6, np.random.default_rng().random, step=0)
        noise.folder = f"part {rank.index}"
        with pytest.raises(EvalkitError, match="too random or too alike"):
            by_evaluate(DataLoader(noise), presharded=False)
        whole = by_evaluate(DataLoader(noise, sampler=DistributedSampler(noise)), presharded=False)
        return len(whole), len(by_evaluate(DataLoader(noise), presharded=True))

    with pytest.warns(evalkit.EvalkitWarning, match="DistributedSampler"):
        assert launch(job, devices=["cpu"] * 2) == [(6, 12)] * 2


def test_random_draws_are_not_taken_for_padding():
    class Some(data.Sampler):
        def __iter__(self):
            return iter(random.sample(range(12), 10))

    def job(rank):
        random.seed(rank.index), torch.manual_seed(rank.index)
        with pytest.raises(EvalkitError, match="same seed on every rank"):
            by_evaluate(DataLoader(data.random_split(pairs(range(12)), [2, 10])[1]), False)
        return len(by_evaluate(loader(12, 1, sampler=Some()), False))

    assert launch(job, devices=["cpu"] * 2) == [10, 10]


def test_frameworks_take_noisy_and_endless_streams_and_steps_that_change_a_batch():
    from ignite.engine import Engine, Events

    from evalkit.integrations.ignite import attach

    class Noisy(Stream):
        def __iter__(self):
            return ({"x": random.random(), "id": number} for number in self.numbers)

    class Endless(SizedStream):
        def __iter__(self):
            return ({"x": 0.0, "id": number} for number in itertools.count())

    def run(batches, presharded=False):
        engine = Engine(lambda _, batch: (dist.barrier(), batch.pop("id")))
        if dist.get_rank() == 0 and not isinstance(batches.dataset, IterableDataset):
            engine.on(Events.COMPLETED)(lambda: next(iter(engine.state.dataloader)))
        attach(engine, METRICS, distributed=True, presharded=presharded, strategy="serial")
        return engine.run(batches).metrics["ids"]

    def job(rank):
        warnings.simplefilter("ignore")
        random.seed(rank.index)
        samples = [{"id": number} for number in range(9)]
        dropping = DataLoader(samples, 4, sampler=DistributedSampler(samples, drop_last=True))
        streams = [DataLoader(kind(range(9)), 3) for kind in (Noisy, Endless)]
        return [run(dropping, presharded=True), *map(run, streams)]

    assert launch(job, devices=["cpu"] * 2) == [[list(range(9))] * 3] * 2


def test_one_dataset_is_not_loaded_to_be_compared():
    class Counted(list):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    def job(rank):
        by_evaluate(DataLoader(Counted(pairs(range(6)))), presharded=False)
        return loaded

    loaded = []
    assert launch(job, devices=["cpu"] * 2) == [[0, 2, 4], [1, 3, 5]]


def test_each_node_may_have_a_dataset_of_its_own():
    def job(rank):
        node = pairs(range(rank.index // 2, 10, 2))
        sampler = DistributedSampler(node, num_replicas=2, rank=rank.index % 2)
        return by_evaluate(DataLoader(node, 2, sampler=sampler), presharded=True)

    with pytest.warns(evalkit.EvalkitWarning, match="DistributedSampler"):
        assert launch(job, devices=["cpu"] * 4) == [list(range(10))] * 4


def test_a_stream_that_is_longer_than_it_says_is_not_cut_short():
    class Longer(Stream):
        def __len__(self):
            return 4

    def job(rank):
        warnings.simplefilter("ignore")
        whole = by_evaluate(DataLoader(Longer(range(10)), 2), presharded=False)
        with pytest.raises(EvalkitError, match="its length is 2 batches"):
            by_lightning(DataLoader(Longer(range(10)), 2), presharded=False)
        return whole

    assert launch(job, devices=["cpu"] * 2) == [list(range(10))] * 2


def test_a_shard_without_a_pool_checks_its_stream_and_its_length():
    def job(rank):
        split = shard(loader(8, 1, sampler=own(8)))
        assert len(split) == 2
        with pytest.warns(evalkit.EvalkitWarning, match="this rank has 4 batches"):
            assert len([*iter(split)]) == len(split) == 4
        list(shard(Stream([0, *own(8)])))  # the first batch is the same everywhere

    with pytest.raises(evalkit.BackgroundError, match="did not see the same batches"):
        launch(job, devices=["cpu"] * 2)
