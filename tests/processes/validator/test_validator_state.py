"""A background score is the foreground's, with all that it can reach as it is at `submit`."""

import contextlib
import functools
import importlib
import os
import random
import sys
import threading
import types

import numpy as np
import pandas
import pytest
import torch
import torchmetrics
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

import evalkit
from evalkit import BackgroundError, EvalkitWarning, InputError, evaluate
from evalkit.batches import arena
from evalkit.metrics import Mean

LOSS = {"loss": Mean(nn.functional.mse_loss)}
BATCHES = [(torch.linspace(0, 1, 8).view(2, 4), torch.ones(2, 4))]
GLOBAL = {"gain": 1.0}


def validating(*job, **options):
    return evalkit.BackgroundValidator(*job, threads=1, **options)


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs, self.count = np.random.rand(600, 4).astype("f"), 20
        self.table = pandas.DataFrame({"target": np.random.rand(600)})

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        return self.inputs[at], np.full(4, self.table.target[at], "f")


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, output, target):
        return ((output - target) * self.weight).square().mean(1)


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.frozen = nn.Parameter(torch.rand(4, 2000), requires_grad=False)
        self.table, self.order = torch.rand(2000, 4).T, np.arange(2000)
        self.config, self.gates, self.number = types.SimpleNamespace(scale=1.0), [1.0], np.exp(0)
        self.activation, self.noise = torch.tanh, torch.Generator().manual_seed(0)

    def forward(self, inputs):
        offset = self.frozen[:, self.order[0]] + self.table[:, 1] + self.shift
        noise = torch.rand(4, generator=self.noise.clone_state()) + torch.rand(4)
        scale = self.config.scale * self.gates[0] * float(self.number) * GLOBAL["gain"]
        scale *= float(os.environ["EVALKIT_TEST_GAIN"])
        return self.activation(self.layers(inputs)) * scale + offset + noise


@pytest.mark.parametrize("seed", range(3))
def test_after_any_change_the_score_is_the_foregrounds(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed), np.random.seed(seed)
    monkeypatch.setenv("EVALKIT_TEST_GAIN", "1")
    monkeypatch.setattr(Net, "shift", 0.0)
    model, head, criterion, rows = Net(), nn.Linear(4, 4), Weighted(), Rows()
    loader, metrics = DataLoader(rows, 6, shuffle=True), {"loss": Mean(criterion)}
    changes = [
        lambda value: model.layers[0].weight.data.mul_(value),
        lambda value: model.layers(torch.rand(5, 4) * value),
        lambda value: model.layers.append(nn.Linear(4, 4)),
        lambda value: model.layers.register_forward_hook(lambda *it: it[2] * value),
        lambda value: model.frozen.data.mul_(value),
        lambda value: model.table.add_(value),
        lambda value: np.random.shuffle(model.order[:50]),
        lambda value: setattr(model.config, "scale", value),
        lambda value: model.gates.insert(0, value),
        lambda value: setattr(model, "number", np.exp(value)),
        lambda value: setattr(model, "activation", lambda it: it.sin() * value),
        lambda value: torch.rand(1, generator=model.noise),
        lambda value: setattr(Net, "shift", value),
        lambda value: monkeypatch.setitem(GLOBAL, "gain", value),
        lambda value: monkeypatch.setenv("EVALKIT_TEST_GAIN", str(value)),
        lambda value: head.bias.data.add_(value),
        lambda value: criterion.weight.data.mul_(value),
        lambda value: metrics.update(other=Mean(lambda output, _: output.sum(1) * value)),
        lambda value: np.random.shuffle(rows.inputs),
        lambda value: rows.table.update(rows.table * value),
        lambda value: setattr(rows, "count", rows.count + 3),
    ]
    draw.shuffle(changes)

    def predict(model, batch):
        return head(model(batch[0]))

    expected, got = [], []
    with validating(model, loader, metrics, predict=predict, max_pending=3) as validator:
        for step, change in enumerate([abs, *changes]):
            change(draw.uniform(0.4, 0.9))
            validator.submit(step)
            expected.append(evaluate(model, loader, metrics, predict=predict).metrics)
            got += [it.metrics for it in validator.finished()]
    got += [it.metrics for it in validator.finished()]
    assert got == [approx(it, rel=1e-5) for it in expected]
    assert len({repr(it) for it in expected}) == len(expected)  # so each change mattered


class Cached(nn.Linear):
    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, inputs):
        self.cache = self.weight.exp() if self.cache is None else self.cache
        return inputs @ self.cache


def test_what_a_validation_leaves_in_the_copy_is_gone_at_the_next():
    model, expected = Cached(4, 4), []
    with validating(model, BATCHES, LOSS) as validator:
        for step in range(3):
            model.train().weight.data += 0.1
            validator.submit(step)
            expected.append(approx(evaluate(model, BATCHES, LOSS).metrics))
    assert [it.metrics for it in validator.wait()] == expected


def test_a_copy_that_writes_to_its_weights_changes_no_other():
    class Merging(nn.Linear):
        def forward(self, inputs):
            return inputs * self.weight.data.add_(1).mean()

    model = Merging(100, 100).requires_grad_(False)
    with validating(model, BATCHES, LOSS) as validator:
        validator.submit(0), validator.submit(1)
    first, second = validator.wait()
    assert first.metrics == second.metrics and torch.equal(second.weights["weight"], model.weight)


def test_lazy_layers_need_one_batch_before_the_first_submit():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    with validating(model, BATCHES, LOSS) as validator:
        with pytest.raises(InputError, match=r"0.weight belongs to a lazy layer"):
            validator.submit(0)
        model(BATCHES[0][0])
        validator.submit(1)
    assert validator.wait()[0].metrics == approx(evaluate(model, BATCHES, LOSS).metrics)


def test_data_that_stays_is_copied_once_and_a_mapped_file_never(monkeypatch, tmp_path):
    copied, put = [], arena.Arena.put
    monkeypatch.setattr(arena.Arena, "put", lambda *it: copied.append(it[1].nbytes) or put(*it))
    np.save(tmp_path / "inputs.npy", np.random.rand(9000, 4).astype("f"))
    rows, model = Rows(), nn.Linear(4, 4)
    rows.inputs, rows.more = np.load(tmp_path / "inputs.npy", "r"), torch.rand(5000)
    with validating(model, loader := DataLoader(rows, 6), LOSS) as validator:
        validator.submit(0), validator.submit(1)
    assert [it for it in copied if it > 10_000] == [rows.more.nbytes]
    assert validator.wait()[1].metrics == approx(evaluate(model, loader, LOSS).metrics)


def test_predict_may_belong_to_the_object_that_holds_the_validator():
    class Runner:
        def __init__(self):
            self.model, self.gain = nn.Linear(4, 4), 1
            self.validator = validating(self.model, BATCHES, LOSS, predict=self.predict)

        def predict(self, model, batch):
            return batch[0] * 0 + self.gain + (os.getpid() == owner)

    owner, runner = os.getpid(), Runner()
    with runner.validator as validator:
        runner.gain = 4
        validator.submit(0)
    assert validator.wait()[0].metrics == {"loss": 9}


def test_what_can_no_longer_be_sent_is_validated_here_and_in_order():
    model, expected = nn.Linear(4, 4), []
    with validating(model, BATCHES, LOSS) as validator:
        with pytest.warns(EvalkitWarning, match="Training waits.*lock"):
            for step, held in enumerate((None, threading.Lock(), None)):
                model.held = held
                model.bias.data.fill_(step)
                validator.submit(step)
                expected.append((step, approx(evaluate(model, BATCHES, LOSS).metrics)))
    assert [(it.weights["bias"][0], it.metrics) for it in validator.wait()] == expected


def test_a_tensor_keeps_its_layout():
    model = nn.Conv2d(16, 16, 3).to(memory_format=torch.channels_last)
    metrics = {"strides": evalkit.metrics.PerBatch(lambda output, _: output, list)}
    with validating(model, BATCHES, metrics, predict=lambda it, _: it.weight.stride()) as validator:
        validator.submit(0)
    (result,) = validator.wait()
    assert result.metrics["strides"] == [model.weight.stride()]
    assert torch.equal(result.weights["weight"], model.weight)


class Highest:
    best = 0.0

    def reset(self):
        self.total = 0.0

    def update(self, output, target):
        self.total += float(output.sum())

    def compute(self):
        self.best = max(self.best, self.total)
        return self.best


class MergingHighest(Highest):
    def merge(self, other):
        self.total += other.total


@pytest.mark.parametrize("how", ["dict", "builder", "thread"])
def test_a_metric_remembers_from_one_validation_to_the_next(how):
    def build():
        extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanAbsoluteError())
        return {"ordered": Highest(), "merged": MergingHighest(), "library": extremes}

    model, own, batches = (
        nn.Linear(1, 1, False),
        build(),
        [(torch.ones(1, 1), torch.zeros(1, 1))] * 2,
    )
    metrics, expected = build if how == "builder" else build(), []
    strategy = {"strategy": "thread", "workers": 2} if how == "thread" else {}
    with validating(model, batches, metrics, max_pending=3, **strategy) as validator:
        for step, weight in enumerate([2.0, 1.0, 4.0, 3.0, 0.5]):
            model.weight.data.fill_(weight)
            if step == 4 and how != "builder":
                metrics["ordered"], own["ordered"] = Highest(), Highest()
            model.lock = threading.Lock() if step == 2 else None  # that one is in the foreground
            with pytest.warns(EvalkitWarning) if step == 2 else contextlib.nullcontext():
                validator.submit(step)
            for metric in own.values():
                metric.reset()
                for inputs, target in batches:
                    metric.update(model(inputs).detach(), target)
            expected.append({name: metric.compute() for name, metric in own.items()})
        found = [result.metrics for result in validator.wait()]
    assert found == expected


def scores_after(model, *changes):
    """In the background and in the foreground, after each change."""
    pairs = []
    with validating(model, BATCHES, LOSS) as validator:
        for change in changes:
            change()
            validator.submit(0)
            pairs.append((validator.wait()[0].metrics, evaluate(model, BATCHES, LOSS).metrics))
    assert len({own["loss"] for _, own in pairs}) == len(changes)
    return zip(*pairs, strict=True)


def test_a_library_that_is_patched_and_mended(monkeypatch):
    relu = nn.functional.relu
    ours, own = scores_after(
        nn.Sequential(nn.Linear(4, 4), nn.ReLU()),
        lambda: monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: relu(x) + 1),
        lambda: monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x - 3),
        monkeypatch.undo,
    )
    assert ours == own


def test_hooks_on_every_module(monkeypatch):
    hooks = nn.modules.module
    monkeypatch.setattr(hooks, "_global_forward_hooks_with_kwargs", {})  # `remove` leaves its entry
    before, after = hooks.register_module_forward_pre_hook, hooks.register_module_forward_hook
    with contextlib.ExitStack() as added:
        ours, own = scores_after(
            nn.Linear(4, 4),
            lambda: added.enter_context(before(lambda _, args: 2 * args[0])),
            lambda: added.enter_context(after(lambda _, args, output: output + 1)),
            lambda: added.enter_context(after(lambda _, a, k, out: 3 * out, with_kwargs=True)),
            added.close,
        )
    assert ours == own


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(f"import threading, types, torch\n{source}\n")
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


NET = "import config\nclass Net(torch.nn.Module):\n def forward(self, x):\n  "


@pytest.mark.parametrize("reading", ["return x * config.gain", "from config import gain"])
@pytest.mark.parametrize(
    "holder",
    [
        "lock = threading.Lock()",
        "class Store:\n lock = threading.Lock()",
        "it = [threading.Lock()]",
    ],
)
def test_a_module_of_settings_that_holds_a_lock(own_module, holder, reading):
    config = own_module("config", f"{holder}\ngain = 1")
    net = own_module("net", f"{NET}{reading}\n  return x * gain")
    changes = [functools.partial(setattr, config, "gain", it) for it in (2, 3)]
    ours, own = scores_after(net.Net(), *changes)
    assert ours == own


def test_an_object_of_settings_that_holds_a_lock(own_module):
    config = own_module("config", "it = types.SimpleNamespace(gain=1, lock=threading.Lock())")
    net = own_module("net", f"{NET}with config.it.lock: return x * config.it.gain")
    changes = [functools.partial(setattr, config.it, "gain", it) for it in (2, 3)]
    ours, own = scores_after(net.Net(), *changes)
    assert ours == own


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_global_log_keeps_its_lines(own_module, tmp_path, mode):
    log = tmp_path / "log"
    config = own_module("config", f"lock = threading.RLock()\nlog = open({str(log)!r}, {mode!r})")
    net = own_module("net", f"{NET}if config.says: print('scored', file=config.log)\n  return x")
    with config.log, validating(net.Net(), BATCHES, LOSS) as validator:
        print("trained", file=config.log, flush=True)
        config.says = False
        validator.submit(0)
        assert validator.wait() and log.read_text() == "trained\n"
        config.says = True
        with (
            pytest.raises(BackgroundError, match="'a'") if mode == "w" else contextlib.nullcontext()
        ):
            validator.submit(1)
            validator.wait()
    assert log.read_text() == {"w": "trained\n", "a": "trained\nscored\n"}[mode]


def test_no_import_empties_a_log(own_module, tmp_path):
    log = tmp_path / "log"
    source = f"import sqlite3\ndb = sqlite3.connect(':memory:')\nlog = open({str(log)!r}, 'w')"
    config = own_module("config", source)
    net = own_module("net", f"{NET}if config.asks: config.db.execute('select 1')\n  return x")
    with config.log, validating(net.Net(), BATCHES, LOSS) as validator:
        print("trained", file=config.log, flush=True)
        config.asks = False
        validator.submit(0)
        assert validator.wait() and log.read_text() == "trained\n"
        config.asks = True
        with pytest.raises(BackgroundError, match=r"config\.db .* would empty config\.log"):
            validator.submit(1)
            validator.wait()
    config.db.close()
    assert log.read_text() == "trained\n"


def test_a_librarys_function_that_cannot_be_pickled_is_imported(own_module):
    config = own_module("config", "import ctypes\ngain = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 3)")
    net = own_module("net", f"{NET}return x * config.gain() + config.shift")
    changes = [functools.partial(setattr, config, "shift", it) for it in (2, 3)]
    ours, own = scores_after(net.Net(), *changes)
    assert ours == own


def test_a_global_model_is_never_taken_from_an_import(own_module):
    config = own_module("config", "model = torch.nn.Linear(4, 4)\nmodel.lock = threading.Lock()")
    net = own_module("net", f"{NET}return config.model(x)")
    with pytest.raises(InputError, match=r"holds a _thread\.lock"):
        scores_after(net.Net(), config.model.reset_parameters)


def test_a_patch_that_cannot_be_sent_matters_only_if_it_is_used(monkeypatch):
    lock, model = threading.Lock(), nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    ours, own = scores_after(model, lambda: monkeypatch.setattr(torch, "save", lambda: lock))
    assert ours == own
    with pytest.raises(BackgroundError, match="which was put into a library"):
        scores_after(
            model, lambda: monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: lock and x)
        )


def test_compiled_functions_and_methods():
    model, act = nn.Linear(4, 4), torch.compile(lambda x: x.sin(), backend="eager")
    model.forward = torch.compile(model.forward, backend="eager")
    model.register_forward_hook(lambda _, __, output: act(output))
    ours, own = scores_after(model, model.reset_parameters)
    assert ours == own
