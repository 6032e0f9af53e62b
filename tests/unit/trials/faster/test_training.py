"""Training is bit for bit what it would have been, and so are the loaders' batches."""

import contextvars
import functools
import itertools
import logging
import random
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from programs import (
    Net,
    Slow,
    Tagger,
    both_ways,
    identical,
    images,
    notes,
    runs,
    same,
    sentences,
    train,
    used,
    validate,
)
from torch.utils.data import DataLoader, SequentialSampler, TensorDataset

import evalkit
from evalkit.changes.settings import Loop
from evalkit.trials.faster.scene import Scene


def rounds_differently(net, images):
    """As other kernels do."""
    return net.work(images) * (1 + 1e-6 * net.convolution.weight.is_contiguous())


def vouching_for(function):
    """As `tune` does, where it finds nothing to add."""
    return evalkit.Settings(
        checked_in=(Loop(function, "160 samples by a SequentialSampler, in batches of 16"),)
    )


def test_validation_is_changed_and_the_teacher_in_training_is_not(eager):
    def build():
        student, teacher, data = Net(rounds_differently), Net(rounds_differently).eval(), images()

        def evaluate():
            return validate(student, data), validate(teacher, images())

        return lambda: train(student, images(shuffle=True), evaluate, teacher=teacher)

    plain, changed, run = both_ways(build, vouching_for("validate"))
    identical(plain[1], changed[1]), same(plain[0], changed[0])
    assert {"split", "channels_last"} <= used(run)


def test_tune_vouches_for_a_loop_even_where_it_adds_no_setting(eager):
    model, data = Net(), images()
    tuned = evalkit.tune(lambda: torch.cat(validate(model, data)).mean().item(), vary=["precision"])
    assert tuned.settings == evalkit.Settings()
    with evalkit.faster(tuned.settings) as run:
        train(model, images(32), lambda: validate(model, data))
    assert "channels_last" in used(run)


@pytest.mark.parametrize(
    "targets",
    [
        lambda outputs, epoch: outputs.softmax(1),
        lambda outputs, epoch: outputs.softmax(1) if epoch > 1 else 1 / 3,  # after a warm-up
        lambda outputs, epoch: outputs.mean(0).softmax(0),  # a score for each class
    ],
)
def test_what_a_function_named_for_validation_gives_may_be_trained_on(eager, targets):
    def build():
        model, data, epochs = Net(rounds_differently), images(), itertools.count()
        labelled = TensorDataset(data.dataset.tensors[0], soft := torch.rand(160, 3))

        def evaluate():
            soft[:] = targets(torch.cat(validate(model, data)), next(epochs))

        return lambda: train(model, DataLoader(labelled, 16), evaluate, 4)

    plain, changed, run = both_ways(build)
    identical(plain[1], changed[1])
    assert "may feed training" in notes(run)


def under_faster(program):
    with evalkit.faster() as run:
        program()
    return run


def test_a_baseline_before_a_trainer_of_a_librarys_keeps_every_bit(eager):
    model, trainer = Net(rounds_differently), mock.Mock()

    def program():
        model.eval()
        with torch.no_grad():
            [model(it) for it, _ in images()]
        trainer.train()

    assert not used(under_faster(program))


def test_it_stops_if_training_that_it_could_not_see_follows_rounded_outputs(eager):
    model, steps = Net(rounds_differently), contextvars.ContextVar("hidden")
    steps.set(torch.optim.SGD(model.parameters(), 0.1).step)
    with pytest.raises(evalkit.EvalkitError, match="now trains"):
        under_faster(lambda: (validate(model, images()), steps.get()()))


def adapt(model):
    return train(model, images(32), list, 1)


class Learner:
    def go(self, model):
        return adapt(model)


class Calibrated:
    def __init__(self, model):
        adapt(model)


def engine(model):
    """As a library's, whose code is not read, but which holds an optimiser."""
    return types.SimpleNamespace(go=functools.partial(torch.optim.SGD(model.parameters(), 1).step))


@pytest.mark.parametrize(
    ("make", "then"),
    [
        (lambda model: {"a": adapt}, lambda it, model: it["a"](model)),
        (lambda model: functools.partial(adapt, model), lambda it, model: it()),
        (lambda model: types.SimpleNamespace(a=Learner()), lambda it, model: it.a.go(model)),
        (lambda model: Learner(), lambda it, model: [getattr(it, to)(model) for to in ["go"]]),
        (lambda model: Calibrated, lambda it, model: it(model)),
        (lambda model: lambda model, how=adapt: how(model), lambda it, model: it(model)),
        (engine, lambda it, model: it.go()),
    ],
)
def test_a_baseline_does_not_stop_training_that_is_held_in_an_object(eager, make, then):
    def build():
        held = make(model := Net(rounds_differently))
        return lambda: (validate(model, images()), then(held, model), model.state_dict())[::2]

    identical(*both_ways(build)[:2])


@pytest.mark.parametrize("is_imported", [False, True])
def test_training_that_is_imported_later_is_foreseen(eager, tmp_path, monkeypatch, is_imported):
    def program():
        validate(model, images())
        from later import go

        go(model)

    (tmp_path / "later.py").write_text(
        "import torch\ngo = lambda it: torch.optim.SGD(it.parameters()).step()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = Net()
    with mock.patch.dict(sys.modules):
        is_imported and __import__("later")
        assert not used(under_faster(program))


class Estimator:
    def fit(self): ...

    def get_params(self): ...


@pytest.mark.parametrize(
    "use",
    [lambda it: (Estimator, it)[1], lambda it: mock.Mock().partial_fit(it) and it],
)
def test_outputs_for_an_estimator_keep_every_bit(eager, use):
    def build():
        model, data = Net(rounds_differently), images()
        return lambda: use(validate(model, data))

    identical(*both_ways(build)[:2])


def test_outputs_that_no_code_scores_keep_every_bit_for_whatever_comes_later(eager):
    def build():
        model, data = Net(rounds_differently).eval(), images()
        return torch.no_grad()(lambda: [model(it) for it, _ in data])

    plain, changed, run = both_ways(build)
    identical(plain, changed)
    assert "may feed training" in notes(run)


class Experiment:
    def __init__(self):
        self.backbone, self.head, self.data = (
            Net(rounds_differently),
            torch.nn.Linear(3, 3),
            images(),
        )

    def first(self):
        self.outputs = torch.cat(validate(self.backbone, self.data))

    def second(self):
        pairs = TensorDataset(self.outputs, self.data.dataset.tensors[1])
        return train(self.head, DataLoader(pairs, 16), list)


def test_a_frozen_models_outputs_keep_every_bit_whatever_the_function_is_called(eager):
    def build():
        experiment = Experiment()
        return lambda: (experiment.first(), experiment.second())[1]

    plain, changed, run = both_ways(build)
    identical(plain, changed)
    assert not used(run)


def test_the_frozen_part_of_a_model_that_learns_is_reused(eager):
    def build():
        backbone, data = Net().requires_grad_(False), images(64)
        backbone.train = lambda mode=True: torch.nn.Module.train(backbone, False)
        model = torch.nn.Sequential(backbone, torch.nn.Linear(3, 3))

        @torch.no_grad()
        def evaluate():
            model.train(False)
            return [model(it) for it, _ in data]

        return lambda: train(model, images(32), evaluate, 4)

    plain, changed, run = both_ways(build)
    same(plain[0], changed[0]), identical(plain[1], changed[1])
    assert "reuse" in used(run)


@pytest.mark.parametrize("settings", [None, evalkit.Settings(channels_last=True)])
def test_features_for_a_later_training_keep_every_bit(eager, settings):
    def build():
        backbone, head, data = Net(rounds_differently).eval(), torch.nn.Linear(3, 3), images()

        def program():
            with torch.no_grad():
                features = torch.cat([backbone(it) for it, _ in data])
            pairs = TensorDataset(features, data.dataset.tensors[1])
            return train(head, DataLoader(pairs, 16), list)

        return program

    plain, changed, run = both_ways(build, settings)
    identical(plain, changed)
    assert "may feed training" in notes(run)


def test_a_lower_precision_and_its_tables_stay_out_of_training():
    def cached(net, images):
        if getattr(net, "table", None) is None:
            net.table = torch.ones(3, 3) @ torch.full((3,), 1 / 3.1)
        return net.work(images) * net.table

    def build():
        student, teacher, data = Net(), Net(cached).eval(), images(32)

        def evaluate():
            teacher.table = None
            return validate(teacher, data)

        return lambda: train(student, images(32), evaluate, teacher=teacher)

    plain, changed, run = both_ways(build, evalkit.Settings(precision="bf16"))
    identical(plain[1], changed[1])
    assert not torch.equal(plain[0][0][0], changed[0][0][0]) and "moves the scores" in run.verdict


def with_slow_data(after=None, between=lambda data: None, **options):
    def build():
        model, data = Net(), Slow(after=after)
        loader = DataLoader(data, 2, **options)

        def evaluate():
            between(data)
            with torch.no_grad():
                return [(model.eval()(it), it.add_(1)) for it, _ in loader]

        return lambda: train(model, images(32, shuffle=True), evaluate, 4)

    return build


def test_batches_are_kept_and_the_loader_still_draws_its_seed():
    plain, changed, run = both_ways(with_slow_data())
    same(plain[0], changed[0]), identical(plain[1], changed[1])
    assert "keep_batches" in used(run) and runs("read") == 32 + 3 * 4


def test_kept_batches_lie_in_memory_as_loaded_ones_do():
    def trimmed(samples):
        batch = torch.stack([it for it, _ in samples])
        return batch[..., : 3 if batch.sum() > 32 else 4]

    def build():
        model, loader = Net().eval(), DataLoader(Slow(), 2, collate_fn=trimmed)
        return lambda: [(model(it), it.stride())[1] for _ in range(4) for it in loader]

    with torch.no_grad():
        plain, changed, run = both_ways(build)
    assert changed == plain and "keep_batches" in used(run)


def stacked(samples):
    return torch.stack([it for it, _ in samples])


def with_a_length(samples):
    (batch := stacked(samples)).length = 2
    return batch, 0


class Epochs(SequentialSampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"collate_fn": lambda it: ((both := stacked(it))[:, :, 1:], both[:, :, :-1])}, "share"),
        ({"collate_fn": lambda it: (stacked(it).repeat(1, 1, 1, 99)[..., :4], 0)}, "far larger"),
        ({"collate_fn": lambda it: (stacked(it).requires_grad_(), 0)}, "not plain"),
        ({"collate_fn": with_a_length}, "not plain"),
        ({"sampler": Epochs(range(32))}, "counts its passes"),
    ],
)
def test_batches_that_a_copy_cannot_stand_for_are_loaded_anew(options, why):
    plain, changed, run = both_ways(with_slow_data(**options))
    same(plain[0], changed[0])
    assert "keep_batches" not in used(run) and why in notes(run)


def counting(data, image):
    data.reads = getattr(data, "reads", 0) + 1
    return image


@pytest.mark.parametrize(
    "options",
    [
        {"after": lambda data, it: it + (torch.rand(1) < 0.02)},
        {"after": lambda data, it: it + 0 * random.random()},
        {"after": lambda data, it: it + np.random.default_rng().random() * 0, "shuffle": True},
        {"after": counting},
        {"after": lambda data, it: it if not it.equal(data.images[17]) else print("odd") or it},
        {"after": lambda data, it: it if not it.equal(data.images[9]) else logging.error("") or it},
        {"between": lambda data: data.images.numpy()[17].__iadd__(1)},
    ],
)
def test_batches_that_may_differ_are_loaded_anew(options):
    plain, changed, run = both_ways(with_slow_data(**options))
    same(plain[0], changed[0]), identical(plain[1], changed[1])
    assert "keep_batches" not in used(run) and runs("read") == 4 * 32


def test_batches_are_loaded_anew_once_a_file_has_changed(tmp_path):
    def between(data):
        data.folder = tmp_path
        if not runs("read") or runs("read") >= 36:
            (tmp_path / "shift").write_text("1" * (1 + (runs("read") > 0)))

    def shifted(data, image):
        return image + int((data.folder / "shift").read_text()) * (
            image is data.images[0] or image.equal(data.images[17])
        )

    _, (scores, _), run = both_ways(with_slow_data(shifted, between))
    assert [round(float(it[8][1].max())) // 10 for it in scores] == [0, 0, 1, 1]
    assert run.table.calls.sum()


def test_a_load_that_writes_to_an_open_file_is_never_skipped(tmp_path):
    with open(tmp_path / "log", "w") as log:
        both_ways(with_slow_data(lambda data, image: log.write("x") and image))
    assert (tmp_path / "log").read_text() == "x" * 2 * 4 * 32


def test_a_file_whose_name_is_computed_is_watched_too(tmp_path):
    class Files(Slow):
        def __getitem__(self, index):
            with open(f"{self.start}{index}.txt") as file:
                return super().__getitem__(index)[0] + int(file.read()), 0

    model, data, found = Net(), Files(), []
    data.start = f"{tmp_path}/sample"
    for index in range(32):
        (tmp_path / f"sample{index}.txt").write_text("0")
    with evalkit.faster() as run, torch.no_grad():
        for turn in range(5):
            if turn == 3:
                (tmp_path / "sample21.txt").write_text("7")
            found.append(max(int((model.eval()(it), it)[1].max()) for it, _ in DataLoader(data, 2)))
    assert found == [0, 0, 0, 7, 7] and run.table.calls.sum()


def test_named_batches_are_for_validation_alone():
    def build():
        model, data = Net(), images(50, 2)
        return lambda: train(model, images(32, shuffle=True), lambda: validate(model, data))

    plain, changed, _ = both_ways(build, evalkit.Settings(batch_size=32))
    identical(plain[1], changed[1])
    assert [list(map(len, it)) for it in changed[0]] == [[32, 18]] * 3
    same(torch.cat(plain[0][2]), torch.cat(changed[0][2]))


def test_it_stops_if_the_model_trains_on_batches_that_it_changed():
    def validation_batches():
        return enumerate(images())

    model = Net()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(evalkit.EvalkitError, match="trains on them"):
        with evalkit.faster(evalkit.Settings(batch_size=8)):
            batches = validation_batches()
            model(next(batches)[1][0]).sum().backward()
            optimiser.step()


QUIRKS = [
    None,
    None,
    rounds_differently,
    lambda net, x: net.work(x - x.mean(0)),
    lambda net, x: net.work(x / x.abs().max().ceil()),
    lambda net, x: net.work(x.roll(1, 0)),
    lambda net, x: net.work(x.add_(1)),
    lambda net, x: net.work(x) + torch.randn(3),
    lambda net, x: net.work(x) + np.random.rand(),
    lambda net, x: net.work(x) + (net.log.append(1) or len(net.log)),
    lambda net, x: net.work(x) + net.count.add_(1).detach(),
    lambda net, x: net.work(x.view(len(x), -1).view(x.shape)),
    lambda net, x: net.work(x) + net.convolution(x).view(len(x), -1)[:, :3],
    lambda net, x: net.work(x).T.contiguous().T,
    lambda net, x: net.work(x) if net.training else net.work(x).squeeze(),
    lambda net, x: net.work(x) if net.training else (net.work(x), x[:, 0, 0, :3])[1],
    lambda net, x: (
        net.work(x) if net.training else (net.work(x), net.head.bias.expand(len(x), 3))[1]
    ),
]
LOADING = [None, None, counting, lambda data, it: it + torch.rand(1), lambda data, it: it.add_(1)]


def random_program(seed):
    choose = random.Random(seed).choice
    quirks, loading = [choose(QUIRKS), choose(QUIRKS)], choose(LOADING)
    size, count, pooling = choose([5, 16]), choose([48, 83]), choose(["masked", "unmasked", "none"])
    mode, shuffle = choose([torch.no_grad, torch.inference_mode]), choose([False, False, True])
    meddle = choose([lambda it: None, lambda it: it.head.bias.data.add_(1)])
    teaches, writes, stops = choose([False, True]), choose([False, True]), choose([3, 99, 99])

    def build():
        student, teacher, tagger = Net(quirks[0]), Net(quirks[1]).eval(), Tagger(pooling)
        loader, texts = DataLoader(Slow(count, loading), size, shuffle), sentences(64)

        def evaluate():
            found = [validate(tagger, texts), meddle(teacher) is None]
            student.eval()
            with mode():
                for number, (inputs, _) in enumerate(loader):
                    found += [student(inputs).clone(), (taught := teacher(inputs)).clone()]
                    if writes and taught.is_contiguous():
                        taught.mul_(2), inputs.zero_()
                    if number == stops:
                        break
            return found

        def program():
            optimiser = torch.optim.SGD(tagger.parameters(), 0.1)
            tagger(*texts.dataset[:4]).sum().backward(), optimiser.step()
            scores, state = train(
                student, images(32, shuffle=True), evaluate, 3, teacher if teaches else None
            )
            return scores, [
                state,
                teacher.state_dict(),
                len(student.log),
                len(teacher.log),
            ]

        return program

    return build


def test_random_programs_give_the_same_scores_and_the_same_training(eager, monkeypatch):
    changes = set()
    for seed in range(40):
        if seed == 8:  # from here on, as if settings held for every loop
            monkeypatch.setattr(Scene, "is_tuned", True)
        plain, changed, run = both_ways(random_program(seed), seed=seed)
        identical(plain[1], changed[1]), same(plain[0], changed[0])
        changes |= used(run)
    assert changes == {"split", "channels_last", "skip_padding", "reuse", "keep_batches"}
