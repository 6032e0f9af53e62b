"""What `faster` does to a model's calls, and what it leaves alone."""

import gc
import itertools
import pickle
import random
import weakref
from unittest import mock

import pytest
import torch
from programs import (
    NOW,
    Net,
    Tagger,
    both_ways,
    identical,
    images,
    notes,
    runs,
    same,
    sentences,
    takes,
    train,
    used,
    validate,
)
from torch import nn
from torch.utils.data import DataLoader

import evalkit
from evalkit.batches.fingerprints import margins_of
from evalkit.trials.faster.reuse import Store
from evalkit.trials.faster.snapshot import Snapshot


def validation(make_model=Net, make_loader=images):
    def build():
        model, loader = make_model(), make_loader()
        return lambda: validate(model, loader)

    return build


def test_a_long_run_gets_faster_and_the_report_says_by_how_much():
    model, loader, began = Net(), images(1600), NOW.get()
    plain, between = validate(model, loader), NOW.get()
    with evalkit.faster() as run:
        same(plain, validate(model, loader))
    before, after = between - began, NOW.get() - between
    assert used(run) == {"split", "channels_last"} and after < before / 4
    saved = float(run.verdict.split("saved about ")[1].split()[0])
    assert saved == pytest.approx(before - after, rel=0.1)
    assert "4 rows" in notes(run) and "both ways" in run._repr_html_()


@pytest.mark.parametrize("batches", [1, 5, 40, 300])
def test_trials_that_win_nothing_cost_little(batches):
    def steady(net, images):
        takes(0.02 * len(images))
        return net.convolution(images)

    model, loader, began = Net(steady), images(16 * batches), NOW.get()
    with evalkit.faster() as run:
        validate(model, loader)
    assert not used(run) and NOW.get() - began <= 1.05 * 0.32 * batches


def in_place(net, images):
    return net.work(images.mul_(0.5))


def appends(net, images):
    net.log.append(len(images))
    return net.work(images)


def counts(net, images):
    net.count += 1
    return net.work(images)


def counts_through_data(net, images):
    net.count.data += 1
    return net.work(images)


def prints(net, images):
    print(len(images))
    return net.work(images)


EFFECTS = {
    "It changes its inputs.": in_place,
    "It keeps state": appends,
    "It keeps state between": counts,
    "It keeps state between calls.": counts_through_data,
    "It prints": prints,
    "It draws random": lambda net, images: net.work(images) + 0 * torch.rand(1),
    "It draws random numbers.": lambda net, images: net.work(images) + 0 * random.random(),
    "shares memory": lambda net, images: (net.work(images), images[:, 0])[1],
}


@pytest.mark.parametrize("why", EFFECTS)
def test_a_call_with_effects_runs_once(eager, why):
    plain, changed, run = both_ways(validation(lambda: Net(EFFECTS[why])))
    identical(plain, changed)
    assert runs("net") == 10 and why in notes(run)


@pytest.mark.parametrize("where", ["on a part", "later", "global"])
def test_hooks_run_once(eager, where, request):
    model, seen = Net(), []

    def hook(module, inputs, output):
        seen.extend([len(output)] if module is model.head else [])

    with evalkit.faster() as run:
        if where == "later":
            validate(model, images())
        add = nn.modules.module.register_module_forward_hook
        request.addfinalizer(
            (add if where == "global" else model.head.register_forward_hook)(hook).remove
        )
        validate(model, images())
    assert seen == [16] * 10 and "hooks" in notes(run)


REPORTED = []


def report(rows):
    REPORTED.append(rows)


def test_a_function_that_the_model_is_given_runs_once(eager):
    class Reporting(Net):
        def forward(self, images, callback):
            callback(len(images))
            return self.work(images)

    model, REPORTED[:] = Reporting().eval(), []
    with evalkit.faster(), torch.no_grad():
        [model(it, report) for it, _ in images()]
    assert REPORTED == [16] * 10


MIXING = {
    "centres": lambda net, x: net.work(x - x.mean(0)),
    "scales by the largest, which every piece has": lambda net, x: net.work(x / x.max().ceil()),
    "mixes only beyond a limit": lambda net, x: net.work(x / x.max() if x.max() > 5 else x),
    "divides by its size": lambda net, x: net.work(x) / len(x),
    "has a pair for each two": lambda net, x: net.work(x) @ net.work(x).T,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_samples_is_not_split(eager, name):
    def loader():
        found = images()
        found.dataset.tensors[0][90] *= 10
        return found

    plain, changed, run = both_ways(validation(lambda: Net(MIXING[name]), loader))
    same(plain, changed)
    assert used(run) == {"channels_last"}


def test_labels_that_rounding_could_flip_keep_every_bit(eager):
    _, _, run = both_ways(validation(lambda: Net(lambda net, x: net.work(x).argmax(1))))
    assert not used(run) and runs("net") == 10 and "could flip" in notes(run)


def test_a_winner_is_checked_again_whatever_the_budget(monkeypatch):
    monkeypatch.setattr("evalkit.trials.faster.ledger._INVESTED", 0)
    model, loader = Tagger(), sentences(960)
    with evalkit.faster() as run:
        validate(model, loader)
    row = run.table.set_index("change").loc["skip_padding"]
    assert row.calls > 50 and row.checks >= 3


def test_a_failure_of_its_own_leaves_the_call_alone(eager, monkeypatch):
    monkeypatch.setattr("evalkit.trials.faster.outputs.layout_of", lambda _: 1 / 0)
    plain, changed, run = both_ways(validation())
    identical(plain, changed)
    assert "ZeroDivisionError" in notes(run)


def test_outputs_keep_their_layout(eager):
    def maps(net, images):
        net.work(images)
        return {"maps": net.convolution(images).contiguous().transpose(1, 3)}

    def evaluate():
        return {model(images)["maps"].stride() for images, _ in images()}

    model = Net(maps).eval()
    with evalkit.faster() as run, torch.inference_mode():
        strides = evaluate()
    assert strides == {(64, 1, 4, 16)} and used(run) == {"split", "channels_last"}
    assert model.convolution.weight.is_contiguous() and not model.convolution.weight.is_inference()


def test_a_new_kind_of_call_is_checked_before_it_is_changed(eager):
    def quirk(net, images):
        return net.work(images - images.mean(0) if len(images) == 11 else images)

    plain, changed, run = both_ways(validation(lambda: Net(quirk), lambda: images(171)))
    same(plain, changed)
    assert "A later check failed" in notes(run)


def test_changed_weights_are_checked_before_an_output_is_handed_over(eager):
    def build():
        model, loader = Net(lambda net, x: net.work(x) + net.count * x[0].sum()), images()
        return lambda: [validate(model, loader), model.count.add_(1), validate(model, loader)]

    plain, changed, run = both_ways(build)
    same(plain, changed)
    assert "A later check failed" in notes(run)


@pytest.mark.parametrize("is_caught", [False, True])
def test_it_stops_if_an_output_that_was_handed_over_may_be_wrong(eager, is_caught):
    def quirk(net, images):
        return net.work(images - images.mean(0) if 0.1 < images.min() < 0.3 else images)

    loader = images(800)
    loader.dataset.tensors[0][130:].clamp_(min=0.2)
    with pytest.raises(evalkit.EvalkitError, match="may be wrong"), evalkit.faster():
        try:
            validate(Net(quirk), loader)
        except evalkit.EvalkitError:
            if not is_caught:
                raise


def test_an_effect_that_comes_late_is_undone_and_made_once(eager):
    def quirk(net, images):
        if images[:, 0, 0, 0].eq(0.5).any():
            net.log.append(len(images))
            net.count += 1
        return net.work(images)

    model, loader = Net(quirk), images()
    loader.dataset.tensors[0][96:112, 0, 0, 0] = 0.5
    with evalkit.faster() as run:
        validate(model, loader)
    assert (model.log, model.count) == ([16], 1) and run.table.calls.sum()


def test_the_parts_of_a_model_with_effects_are_changed(eager):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = Net(), 0

        def forward(self, images):
            self.calls += 1
            return self.net(images) * self.calls

    plain, changed, run = both_ways(validation(Counting, lambda: images(320)))
    same(plain, changed)
    assert set(run.table.target[run.table.status == "kept"]) == {"Net"}


@pytest.mark.parametrize(
    ("pooling", "is_skipped"), [("masked", True), ("unmasked", False), ("none", False)]
)
def test_padding_is_skipped_only_where_no_output_shows_it(pooling, is_skipped):
    plain, changed, run = both_ways(validation(lambda: Tagger(pooling), sentences))
    same(plain, changed)
    assert ("skip_padding" in used(run)) == is_skipped


def test_the_setting_skips_padding_that_shows_and_keeps_the_real_steps():
    torch.manual_seed(0)
    model, loader = Tagger("none"), sentences()
    real, plain = loader.dataset.tensors[1].bool(), torch.cat(validate(model, loader))
    with evalkit.faster(evalkit.Settings(skip_padding=True)):
        changed = torch.cat(validate(model, loader))
    same(plain[real], changed[real])
    assert not changed[32:48, 40:].any()


def limited(most, then=lambda net, images: net.work(images)):
    def quirk(net, images):
        if len(images) > most:
            raise torch.OutOfMemoryError("out of memory")
        return then(net, images)

    return quirk


def test_a_call_that_runs_out_of_memory_is_split():
    model, loader = Net(), images(48)
    plain, model.quirk = validate(model, loader), limited(5)
    with evalkit.faster() as run:
        same(plain, validate(model, loader))
    assert "rescue" in used(run) and "4 rows" in notes(run)


def test_quick_calls_are_rescued_as_often_as_they_need_it(monkeypatch):
    monkeypatch.setattr("evalkit.trials.faster.router._QUICK", 100)
    model, loader = Net(), images(48)
    plain, model.quirk = validate(model, loader), limited(5)
    with evalkit.faster():
        same(plain, validate(model, loader))


@pytest.mark.parametrize("then", [MIXING["centres"], appends])
def test_it_stays_out_of_memory_if_it_cannot_be_split(then):
    model = Net(limited(5, then))
    with pytest.raises(torch.OutOfMemoryError), evalkit.faster():
        validate(model, images())
    assert not model.log


def distillation(between=lambda teacher: None, use=lambda it: it.clone()):
    def build():
        student, teacher, data = Net(), Net(name="teacher").eval(), images(64)

        def evaluate():
            between(teacher)
            with torch.no_grad():
                return [use(teacher(inputs)) for inputs, _ in data]

        return lambda: train(student, images(32, shuffle=True), evaluate, 4, teacher)

    return build


def test_a_frozen_models_outputs_are_reused_though_the_caller_writes_to_them():
    plain, changed, run = both_ways(distillation(use=lambda it: it.mul_(2)))
    same(plain, changed)
    assert "reuse" in used(run) and run.table.set_index("change").calls["reuse"] >= 10


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.head.weight.data.neg_(),
        lambda it: it.head.bias.detach().numpy().__iadd__(1),
        lambda it: setattr(it.head.weight, "data", it.head.weight.data.flip(0)),
        lambda it: setattr(it, "scale", it.scale + 1),
        lambda it: setattr(it, "head", nn.Linear(4, 3)),
        lambda it: it.norm.running_mean.add_(1),
    ],
)
def test_nothing_is_reused_once_the_model_has_changed(change):
    turns = itertools.cycle([False, False, False, True])
    plain, changed, run = both_ways(distillation(lambda it: next(turns) and change(it)))
    same(plain, changed)
    assert "reuse" in used(run)


LAYOUTS = [
    lambda it: it[:, None].repeat(1, 5, 1)[:, 2],
    lambda it: it[:1].expand(len(it), 3),
    lambda it: it[:, None, :, None].contiguous().permute(0, 3, 1, 2),
    lambda it: it.sum(),
    lambda it: it[:0],
    lambda it: it.numpy()[::-1, ::2],
]


@pytest.mark.parametrize("lay_out", LAYOUTS)
def test_a_reused_output_lies_in_memory_as_the_plain_one_does(lay_out):
    def build():
        model, data = Net(lambda net, it: lay_out(net.work(it))).eval(), images(64)
        return lambda: [model(it) for _ in range(4) for it, _ in data]

    def form(it):
        return it.tolist(), (it.stride(), it.storage_offset()) if torch.is_tensor(
            it
        ) else it.strides

    with torch.no_grad():
        plain, changed, run = both_ways(build)
    assert [*map(form, changed)] == [*map(form, plain)] and "reuse" in used(run)


def test_a_change_that_no_call_used_is_not_advised():
    model = Net()
    with evalkit.faster(evalkit.Settings(channels_last=True)) as run:
        validate(model, images(16))
    assert "no later call" in notes(run) and "kept" not in set(run.table.status)


def test_reuse_keeps_within_its_memory(monkeypatch):
    monkeypatch.setattr("evalkit.trials.faster.ledger.free_memory", lambda: 6000)
    _, _, run = both_ways(distillation())
    assert 0 < run.table.set_index("change").calls["reuse"] <= 2 * 3


def test_reuse_says_so_if_the_weights_are_too_slow_to_read(monkeypatch):
    contents = Snapshot.contents
    monkeypatch.setattr(Snapshot, "contents", lambda it: (takes(10), contents(it))[1])
    plain, changed, run = both_ways(distillation())
    same(plain, changed)
    assert "reuse" not in used(run)
    assert "too long to see that its weights" in run.table.set_index("change").note["reuse"]


def test_a_digest_on_a_device_sees_flipped_signs_and_swaps():
    weights = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    variants = (
        weights,
        -weights,
        weights.roll(1),
        weights.roll(1024),
        weights.index_fill(0, torch.tensor(4999), 0),
    )
    assert len({tuple(margins_of(it.view(torch.uint8)).tolist()) for it in variants}) == 5


def test_it_leaves_no_trace_and_keeps_no_model_alive(eager):
    def hooks():
        return dict(vars(nn.Module)), dict(vars(DataLoader)), gc.callbacks[:]

    model, before = Net(), hooks()
    validate(model, images())
    saved = pickle.dumps(list(vars(model)))
    with evalkit.faster() as run:
        with torch.no_grad():
            [model(it).argmax(1) for it in torch.rand(8, 16, 2, 4, 4)]
        assert used(run) and pickle.dumps(list(vars(model))) == saved
        link, model = weakref.ref(model), None
        gc.collect()
        assert link() is None
    assert hooks() == before


def test_one_block_runs_at_a_time():
    with evalkit.faster() as run, pytest.raises(evalkit.InputError, match="one block at a time"):
        evalkit.faster().__enter__()
    assert "saw no validation" in run.verdict
    with pytest.raises(evalkit.InputError, match="Settings"):
        evalkit.faster({"batch_size": 2})


def test_a_profile_shows_and_saves_what_was_done(eager, tmp_path):
    with evalkit.faster(), evalkit.profiling() as profile:
        validate(Net(), images())
    profile.save(tmp_path / "profile.json"), profile.to_html(tmp_path / "page.html")
    shown = repr(evalkit.Profile.load(tmp_path / "profile.json"))
    assert "faster() saved about" in shown and "split=" in (tmp_path / "page.html").read_text()


def test_a_baseline_before_the_first_step_is_not_kept_for_reuse(monkeypatch):
    model, data = Net(), images()
    monkeypatch.setattr(Store, "put", mock.Mock())
    with evalkit.faster():
        validate(model, data)
        train(model, images(32), list, 1)
    assert not Store.put.called


def test_checkpoints_that_are_scored_in_turn_are_not_read_in_full(monkeypatch):
    model, data = Net(), images(32)
    monkeypatch.setattr(Snapshot, "contents", mock.Mock(side_effect=AssertionError))
    with evalkit.faster() as run:
        for _ in range(4):
            model.load_state_dict(Net().state_dict())
            validate(model, data)
    assert not Snapshot.contents.called and not used(run)
