"""`Settings` changes how a pass is run, and neither its samples nor what it was given."""

import functools
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sequences import batches_of, flat, length, padded, sequences
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import evalkit
from evalkit import InputError, Settings, UnavailableError, evaluate
from evalkit.metrics import Mean

LOADERS = {
    "plain": lambda it: {"batch_size": 4},
    "shuffled": lambda it: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda it: {"batch_size": 4, "drop_last": True, "shuffle": True},
    "some": lambda it: {"batch_size": 3, "sampler": range(0, len(it), 2)},
    "repeats": lambda it: {"batch_size": 3, "sampler": data.RandomSampler(it, True, 9)},
    "uneven": lambda it: {"batch_sampler": [[0], [3, 1, 2]]},
}


@given(st.sampled_from(list(LOADERS)), st.integers(5, 20), st.integers(1, 9), st.booleans())
def test_any_loader_keeps_its_samples(kind, count, size, sorts):
    dataset = sequences(count)
    loader = DataLoader(dataset, collate_fn=padded, **LOADERS[kind](dataset))
    before, attributes = batches_of(loader), dict(vars(loader))
    after = batches_of(loader, {"batch_size": size, "sort_by": length if sorts else None})
    expected = sorted(flat(before), key=lambda it: -length(dataset[it]) * sorts)
    assert after == [expected[at : at + size] for at in range(0, len(expected), size)]
    assert vars(loader) == attributes


class Stream(data.IterableDataset):
    def __iter__(self):
        return ((0, number) for number in range(5))


def test_a_stream_can_have_another_batch_size():
    assert batches_of(DataLoader(Stream(), 2), {"batch_size": 3}) == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ([(0, 0)], {"batch_size": 2}, "come from a list, and only a DataLoader"),
        (DataLoader(sequences(3), None), {"batch_size": 2}, "its dataset makes the batches"),
        (DataLoader(Stream(), 2), {"sort_by": len}, "has one order"),
        (DataLoader(Stream(), 2), {"loader_workers": 2}, "each worker might repeat"),
        (DataLoader(Stream(), 2, drop_last=True), {"batch_size": 3}, "would drop other samples"),
        ([], {"batch_size": 0}, "batch_size must be a whole number"),
        ([], {"sort_by": "words"}, "a function of one sample"),
        ([], {"precision": "half"}, "one of bf16, fp16, tf32"),
        ([], {"compile": "yes"}, "True or False"),
    ],
)
def test_what_cannot_be_changed_says_why(source, settings, message):
    with pytest.raises(InputError, match=message):
        batches_of(source, settings)


class Spy:
    def reset(self):
        self.seen = None

    def update(self, output, target):
        self.seen = output.dtype, output.is_contiguous(), torch.is_autocast_enabled("cpu"), output

    def compute(self):
        return self.seen


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_changed_for_its_own_calls_only(fails, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial)
    model, inside, inputs = nn.Sequential(nn.Conv2d(3, 4, 3)), [], torch.rand(2, 3, 8, 8)
    weight, attributes = model[0].weight, set(vars(model))
    memory = weight.data_ptr(), weight.stride()

    def predict(model, batch):
        output = model(batch[0])
        inside.append((output.dtype, output.is_contiguous(), "forward" in vars(model)))
        return 1 / 0 if fails else output

    settings = Settings(precision="bf16", channels_last=True, compile=True)
    run = functools.partial(evaluate, model, [(inputs, 0)], {"m": Spy()}, predict=predict)
    if fails:
        with pytest.raises(ZeroDivisionError):
            run(settings=settings)
    else:
        result = run(settings=settings)
        assert result.metrics["m"][:3] == (torch.float32, True, False)
        assert torch.allclose(result.metrics["m"][3], model(inputs), atol=0.03)
        assert "1 batch; bf16, channels_last, compile)" in repr(result)
    assert inside == [(torch.bfloat16, False, True)]
    assert model[0].weight is weight and (weight.data_ptr(), weight.stride()) == memory
    assert set(vars(model)) == attributes and model(inputs).dtype == torch.float32


def test_the_next_pass_in_bf16_sees_new_weights():
    model, batches = nn.Linear(1, 1, bias=False), [(torch.ones(1, 1), 0)]
    for value in (1.0, 2.0):
        nn.init.constant_(model.weight, value)
        result = evaluate(model, batches, {"m": Spy()}, settings=Settings(precision="bf16"))
        assert result.metrics["m"][3].item() == value


def test_tf32_needs_a_gpu():
    with pytest.raises(UnavailableError, match="needs a CUDA GPU"):
        batches_of([(0, torch.ones(1))], {"precision": "tf32"})


def test_sorting_keeps_the_sizes_of_uneven_batches():
    loader = DataLoader(sequences(4), batch_sampler=[[0], [3, 1, 2]], collate_fn=padded)
    assert batches_of(loader, {"sort_by": length}) == [[1], [2, 3, 0]]


def test_a_rebuilt_loader_counts_its_batches_without_reading_a_sample():
    loader = Settings(batch_size=3, sort_by=lambda _: 1 / 0).rebuild(DataLoader(range(10), 4))
    assert (len(loader), loader.batch_size) == (4, 3)


class Table:
    angles = None


class Rotary(nn.Module):
    """It keeps its table for the last length, in one of the usual places."""

    def __init__(self, place):
        super().__init__()
        self.place, self.length, self.log = place, None, []
        self.by_name, self.helper, self.pair, self.head = {}, Table(), [None], nn.LazyLinear(1)
        self.register_buffer("buffer", None, persistent=False)

    def holder(self):
        return {
            "attribute": (vars(self), "table"),
            "buffer": (self._buffers, "buffer"),
            "dict": (self.by_name, "table"),
            "object": (vars(self.helper), "angles"),
            "list": (self.pair, 0),
        }[self.place]

    def forward(self, x):
        holder, key = self.holder()
        if self.length != x.shape[1]:
            self.length = x.shape[1]
            holder[key] = (torch.arange(600.0, 600 + self.length)[:, None] @ torch.ones(1, 1)).cos()
        self.log.append(self.head(x[:, :1]))
        return holder[key][:, 0].expand_as(x)


@pytest.mark.filterwarnings("ignore:Part of the profiler failed")
@pytest.mark.parametrize("place", ["attribute", "buffer", "dict", "object", "list"])
def test_what_a_model_caches_under_a_precision_lasts_for_that_call(place):
    def table(length, **settings):
        batches = [(torch.ones(1, length), torch.ones(1))]
        metrics = {"it": evalkit.metrics.PerBatch(lambda output, _: output[0].tolist())}
        return evaluate(model, batches, metrics, settings=Settings(**settings)).metrics["it"][0]

    model, right = Rotary(place), torch.arange(600.0, 603).cos().tolist()
    assert table(3, precision="bf16") != right and table(3) == right
    holder, key = model.holder()
    before = holder[key]
    table(5, precision="bf16")
    assert holder[key] is before and model.length == 3 and len(model.log) == 3


@pytest.mark.parametrize("batches", [1, 3])
def test_a_lower_precision_leaves_the_totals_that_the_model_keeps(batches):
    class Counter(nn.Module):
        seen = torch.zeros(2)

        def update(self):
            self.seen = self.seen + 1

        def compute(self):
            return self.seen.tolist()

    def step(model, batch):
        model.metric.update()
        model.loss, model.steps = model.loss + batch[0].sum(), model.steps + 1
        model.last = model.outputs[model.steps] = output = model(batch[0])
        model.all = torch.cat([model.all, output])
        return output

    model = nn.Linear(2, 1)
    model.metric, model.loss, model.steps = Counter(), 0, 0
    model.outputs, model.all = {}, torch.zeros(0, 1)
    loader, metrics = [(torch.ones(1, 2), torch.ones(1, 1))] * batches, {"m": Mean(torch.sub)}
    evaluate(model, loader, metrics, predict=step, settings=Settings(precision="bf16"))
    assert (model.loss, model.steps) == (2 * batches, batches)
    assert model.metric.compute() == [batches] * 2
    assert len(model.outputs) == len(model.all) == batches and model.last is model.outputs[batches]


@pytest.mark.parametrize("on_the_model", [True, False])
def test_what_predict_makes_once_in_a_lower_precision_is_dropped(on_the_model):
    class ZeroShot:
        def __call__(self, model, batch):
            own.calls += 1
            if own.classes is None:
                own.classes = model(torch.eye(2))
            return model(batch[0]) @ own.classes

    model, predict = nn.Linear(2, 2), ZeroShot()
    own = model if on_the_model else predict
    own.classes, own.calls = None, 0
    job = model, [(torch.ones(1, 2), torch.ones(1, 2))] * 2, {"m": Mean(torch.sub)}
    evaluate(*job, predict=predict, settings=Settings(precision="bf16"))
    assert own.classes is None and own.calls == 2


@pytest.mark.parametrize("inside", [True, False])
def test_a_table_that_every_call_makes_anew_is_dropped(inside):
    class Positions(nn.Module):
        length = table = None

        def forward(self, x):
            return x * self.table_for(x.size(1))

        def table_for(self, length):
            if length != self.length:
                self.length, self.table = length, torch.ones(1, length) @ torch.eye(length)
            return self.table

    positions, batches = Positions(), [(torch.ones(1, it), 0.0) for it in (2, 3, 4)]
    model, metrics = nn.Sequential(positions) if inside else positions, {"m": Mean(torch.sub)}
    evaluate(model, batches, metrics, settings=Settings(precision="bf16"))
    assert positions.length is positions.table is None


@pytest.mark.parametrize(
    ("settings", "note"),
    [({"precision": "bf16"}, r"\.float\(\)"), ({"sort_by": lambda it: it[5]}, "one sample")],
)
def test_an_error_that_a_setting_causes_names_the_fix(settings, note):
    job = nn.Linear(2, 2), DataLoader([(torch.ones(2), 0)]), {"m": Mean(torch.sub)}
    with pytest.raises((TypeError, IndexError), match=note):
        evaluate(
            *job, predict=lambda model, it: model(it[0]).numpy(), settings=Settings(**settings)
        )


def test_a_loader_that_stops_early_gets_no_other_batches():
    class Limited(DataLoader):
        def __iter__(self):
            return itertools.islice(super().__iter__(), len(self))

        def __len__(self):
            return 2

    with pytest.raises(InputError, match="Limited does not give the batches of its batch_sampler"):
        Settings(batch_size=4).rebuild(Limited(range(20), 2))


def test_a_rebuilt_batch_sampler_has_its_size():
    for settings, size in ((Settings(batch_size=4), 4), (Settings(sort_by=int), 2)):
        assert settings.rebuild(DataLoader(range(20), 2)).batch_sampler.batch_size == size


class Rotating(data.BatchSampler):
    start = 0

    def set_epoch(self, epoch):
        self.start = epoch

    def __iter__(self):
        return ([(it + self.start) % 6 for it in batch] for batch in super().__iter__())


def test_a_rebuilt_batch_sampler_has_the_originals_methods_and_can_be_pickled():
    loader = DataLoader(range(6), batch_sampler=Rotating(range(6), 2, False))
    loader = Settings(batch_size=3).rebuild(loader)
    loader.batch_sampler.set_epoch(1)
    for it in (loader, pickle.loads(pickle.dumps(loader))):
        assert [batch.tolist() for batch in it] == [[1, 2, 3], [4, 5, 0]]


def test_a_view_that_channels_last_breaks_names_the_setting():
    job = nn.Conv2d(3, 2, 3), [(torch.ones(2, 3, 5, 5), 0)], {"m": Mean(torch.sub)}
    settings = Settings(channels_last=True)
    with pytest.raises(RuntimeError, match="channels_last=True changes the strides"):
        evaluate(*job, predict=lambda model, it: model(it[0]).view(2, -1), settings=settings)
