"""`SavedState` puts back what a run changed, whatever holds it."""

import collections
import dataclasses
import functools
import io
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from evalkit.changes.caches import dropping_caches
from evalkit.changes.state import SavedState

COUNT, TABLES = 0, {}


@functools.cache
def table_for(size):
    return torch.ones(size)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Keeper(nn.Embedding):
    calls, shared = 0, []

    def __init__(self):
        super().__init__(3, 4, max_norm=0.1)  # which rewrites the weights that it reads
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("growing", torch.zeros(0))
        self.lock, self.array, self.slotted = threading.Lock(), np.zeros((2, 2)).T, Slotted()
        self.recent, self.names = collections.deque(maxlen=2), set()
        self.counter, self.ordered = collections.Counter(), collections.OrderedDict(a=1, b=2)
        self.config = types.SimpleNamespace(deep=[{"step": 0}], swapped=torch.zeros(1))
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.legacy, self.own = np.random.RandomState(0), torch.Generator()
        self.seeds = np.random.SeedSequence(0)
        seen = 0

        def closure(log=[]):  # noqa: B006
            nonlocal seen
            seen += 1
            log.append(0)
            return seen, len(log)

        self.closure = closure

    @torch.no_grad()
    def forward(self, ids):
        global COUNT
        COUNT += 1
        Keeper.calls += 1
        before = self.weight.sum().item()
        super().forward(ids)
        self.total.data += 1
        self.growing.resize_(len(self.growing) + 1)
        self.array += 1
        self.slotted.count += 1
        self.config.deep[0]["step"] += 1
        self.config.swapped.data = self.config.swapped + 1
        self.made = getattr(self, "made", 0) + 1
        self.ordered.move_to_end(next(iter(self.ordered)))
        self.counter["calls"] += 1
        for add in (self.recent.append, self.names.add, self.shared.append):
            add(COUNT)
        TABLES[COUNT] = table_for(COUNT)
        draws = [it.random() for it in (self.python, self.numpy, self.legacy, random, np.random)]
        draws += [torch.rand(1, generator=it) for it in (self.own, None)]
        draws += [self.numpy.spawn(1)[0].random(), self.seeds.spawn(1)]
        held = {k: v for k, v in vars(self).items() if k not in ("closure", "lock", "own")}
        outside = COUNT, Keeper.calls, self.shared, TABLES, table_for.cache_info(), self.closure()
        return repr((before, draws, held, outside))


def test_a_model_runs_afterwards_as_if_it_had_not_run():
    table_for.cache_clear()
    model, ids = Keeper(), torch.arange(3)
    with pytest.raises(KeyError), SavedState(model) as state:
        first = model(ids)
        assert model(ids) != first
        state.restore()
        assert model(ids) == first
        raise KeyError
    assert model(ids) == first


def test_a_package_of_the_users_is_followed(tmp_path, monkeypatch):
    files = {
        "__init__": "",
        "late": "ready = True",
        "dotted": "seen = []",
        "local": "import random; draw = random.Random(0)",
        "steps": """import own_package.dotted, own_package.local as _
def step():
    from .local import draw
    from . import late
    own_package.dotted.seen.append(own_package.late.ready)
    return draw.random(), len(own_package.dotted.seen)""",
    }
    (tmp_path / "own_package").mkdir()
    for name, source in files.items():
        (tmp_path / "own_package" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from own_package.steps import step

    with SavedState(step):
        first = step()
    assert step() == first


def test_a_generator_that_a_librarys_class_shares_is_put_back():
    shared = {"__module__": "numpy", "draw": np.random.RandomState(0)}
    transform = type("Noise", (type("Base", (), shared),), {"__module__": "numpy"})()
    with SavedState(transform):
        first = transform.draw.random()
    assert transform.draw.random() == first


def test_the_number_of_threads_is_put_back(one_thread):
    with SavedState():
        torch.set_num_threads(2)
    assert torch.get_num_threads() == 1


def test_a_lazy_model_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    with SavedState(model):
        first = model(torch.ones(2, 3))
    assert type(model[0]) is nn.LazyLinear and model[0].has_uninitialized_params()
    assert torch.equal(model(torch.ones(2, 3)), first)


def test_samples_that_are_changed_in_place_are_put_back():
    rows = torch.zeros(2000, 2)
    samples = [
        {"x": row, "ids": [1, 2], "nan": torch.full([1], torch.nan).expand(3)} for row in rows
    ]
    with SavedState(samples):
        for sample in samples:
            sample.pop("x").add_(1)
            sample["ids"].append(3)
    assert not rows.any() and {(*it, len(it["ids"])) for it in samples} == {("x", "ids", "nan", 2)}


def test_an_object_that_follows_an_open_file_is_left_as_it_is():
    from PIL import Image

    Image.new("L", (2, 2), 7).save(file := io.BytesIO(), "png")
    with SavedState(images := [Image.open(file)]):
        images[0].load()
    assert images[0].getpixel((0, 0)) == 7


def test_an_unchanged_tensor_is_not_written_to():
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    with SavedState([weight]):
        pass
    loss.backward()
    assert weight.grad.tolist() == [2, 2]


class Caching(nn.Module):
    shared = None

    def forward(self, x):
        Caching.shared = x if Caching.shared is None else Caching.shared
        return Caching.shared, TABLES.setdefault("x", x), table_for(9)


def test_tensors_that_are_cached_outside_the_model_are_dropped_too():
    model, one, two = Caching(), torch.ones(1), torch.ones(1)
    with dropping_caches(Caching.__call__, model) as call:
        table = call(model, one)[2]
    assert not {id(it) for it in model(two)} & {id(one), id(table)}


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_model_that_adapts_gets_its_optimiser_and_its_draws_back(steps_before):
    model = nn.Linear(2, 1)
    model.optimiser = torch.optim.Adam(model.parameters())
    model.schedule = torch.optim.lr_scheduler.ExponentialLR(model.optimiser, 0.5)
    model.draws = torch.quasirandom.SobolEngine(2, scramble=True)

    def adapted(steps):
        for _ in range(steps):
            model(model.draws.draw(4)).square().sum().backward()
            model.optimiser.step(), model.optimiser.zero_grad(), model.schedule.step()
        return model.weight.tolist()

    adapted(steps_before)
    with SavedState(model):
        expected = adapted(3)
    assert adapted(3) == expected
