"""`tune(validate)`, and what `faster` does with its settings."""

import enum
import itertools

import pytest
import torch
from programs import (
    Net,
    Tagger,
    both_ways,
    draws,
    identical,
    images,
    same,
    sentences,
    takes,
    train,
    used,
)

import evalkit
from evalkit import Settings


def slow_to_start(net, images):
    takes(0.01 + 1e-4 * len(images), "net")
    return net.head(images.mean((1, 2)))


@torch.no_grad()
def score(model, loader, how="weighted"):
    losses = [torch.nn.functional.cross_entropy(model(x), y, reduction="none") for x, y in loader]
    if how == "draws":
        [torch.rand(1) for _ in losses]
    means = torch.stack([it.mean() for it in losses])
    return {"loss": float(means.mean() if how == "by batch" else torch.cat(losses).mean())}


def test_it_finds_a_batch_size_and_the_real_run_gets_it():
    def build():
        model, data, other = Net(slow_to_start), images(201, 2), images(33, 2)

        def after_an_epoch():
            return score(model, data), score(model, other, "by batch")

        return lambda: train(model, images(32, shuffle=True), after_an_epoch)

    model, data = Net(slow_to_start), images(201, 2)
    torch.manual_seed(1)
    tuned, after = evalkit.tune(lambda: score(model, data)), torch.rand(1)
    assert torch.manual_seed(1) and torch.rand(1) == after
    assert tuned.settings.batch_size >= 32 and "with the same scores" in tuned.verdict
    plain, changed, run = both_ways(build, tuned.settings)
    identical(plain[1], changed[1]), same(plain[0], changed[0])  # the other loader was not checked
    assert used(run) == {"batch_size"} and "faster(tuned.settings)" in tuned.code


def test_a_loop_that_stops_early_in_the_real_run_keeps_its_batches():
    model, data = Net(slow_to_start), images(201, 2)

    @torch.no_grad()
    def evaluate(most=1000):
        return float(torch.cat([model(x) for x, _ in itertools.islice(data, most)]).mean())

    def real_run():
        return train(model, images(32), lambda: evaluate(10))

    settings = evalkit.tune(lambda: evaluate()).settings
    with evalkit.faster(settings) as run:
        real_run()
    assert settings.batch_size and not used(run) and "all of its batches" in run.table.note.sum()


@pytest.mark.parametrize(("how", "why"), [("by batch", "loss is"), ("draws", "random numbers")])
def test_a_loop_that_depends_on_its_batches_keeps_them(how, why):
    model, data = Net(slow_to_start), images(201, 2)
    tuned = evalkit.tune(lambda: score(model, data, how))
    assert tuned.settings == Settings() and why in " ".join(tuned.table.note)


@pytest.mark.parametrize("counts_padding", [False, True])
def test_padding_is_skipped_if_the_scores_leave_it_out(counts_padding):
    model, data = Tagger("none").eval(), sentences()

    @torch.no_grad()
    def validate():
        steps = (model(ids, mask)[mask.bool() | counts_padding] for ids, mask in data)
        return sum(float(it.square().sum()) for it in steps)

    assert evalkit.tune(validate).settings.skip_padding != counts_padding


def test_a_lower_precision_needs_a_tolerance():
    def quick_in_bf16(net, images):
        takes(0.01 if torch.is_autocast_enabled("cpu") else 0.02)
        return net.head(images.mean((1, 2)))

    model, data, vary = Net(quick_in_bf16), images(), {"precision": ["bf16"]}
    assert evalkit.tune(lambda: score(model, data), vary=vary).settings == Settings()
    tuned = evalkit.tune(lambda: score(model, data), vary=vary, tolerance=0.01)
    assert tuned.settings == Settings(precision="bf16")


@pytest.mark.parametrize(
    ("outcome", "why"),
    [(lambda it: {"f1": 0.0}, "would hide a change"), (lambda it: next(COUNT), "from run to run")],
)
def test_scores_that_cannot_vouch_keep_nothing(outcome, why):
    model, data = Net(slow_to_start), images(201, 2)
    tuned = evalkit.tune(lambda: outcome(score(model, data)))
    assert tuned.settings == Settings() and why in tuned.verdict


COUNT = iter(range(2, 99))


def test_it_keeps_to_its_time():
    model, data = Net(slow_to_start), images(200, 2)
    assert "time ran out" in evalkit.tune(lambda: score(model, data), seconds=2.5).verdict


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Net(),), "tune\\(model, loader"),
        ((draws, [1]), "no arguments"),
        ((lambda: None,), "no score"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(evalkit.InputError, match=message):
        evalkit.tune(*arguments)


def test_settings_are_saved_with_their_loops(tmp_path):
    model, data, path = Net(slow_to_start), images(201, 2), tmp_path / "settings.json"
    settings = evalkit.tune(lambda: score(model, data)).settings
    settings.save(path), settings.save(path)
    loaded = Settings.load(path)
    assert loaded == settings and loaded.checked_in == settings.checked_in != ()
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert Settings.load(path) == settings


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"format": "evalkit-profile"}',
        '{"format": "evalkit-settings", "version": 2, "settings": {}}',
        '{"format": "evalkit-settings", "version": 1, "settings": {"speed": 2}}',
        '{"format": "evalkit-settings", "version": 1, "settings": {"batch_size": 0}}',
    ],
)
def test_a_bad_file_of_settings_is_refused(tmp_path, text):
    (path := tmp_path / "settings.json").write_text(text)
    with pytest.raises(evalkit.InputError, match=r"settings\.json|batch_size must"):
        Settings.load(path)


def test_settings_replace_no_other_file(tmp_path):
    (path := tmp_path / "config.json").write_text("{}")
    with pytest.raises(evalkit.InputError, match="would overwrite"):
        Settings(batch_size=2).save(path)
    assert path.read_text() == "{}"


Summary = enum.Enum("Summary", "MEAN")


class Meter:
    def __init__(self, mean):
        self.mean, self.summary = mean, Summary.MEAN


@pytest.mark.parametrize("is_by_batch", [False, True])
@pytest.mark.parametrize(
    "outcome",
    [
        lambda loss, dice: {"loss": loss, "dice": dice, "aux": 0.0, "labels": [0.0, 1.0]},
        lambda loss, dice: {"loss": Meter(loss), "dice": Meter(dice)},
        lambda loss, dice: torch.tensor([loss, 100 * (1 - dice)]),
        lambda loss, dice: dice - loss,
    ],
)
def test_a_model_that_predicts_nothing_does_not_hide_a_mean_of_batches(outcome, is_by_batch):
    @torch.no_grad()
    def validate():
        pairs = [(model(x)[:, 0], y == 0) for x, y in data]
        whole = [torch.cat(it) for it in zip(*pairs, strict=True)]
        dices = [
            2 * ((x > 0) & y).sum() / ((x > 0).sum() + y.sum() + 1e-8)
            for x, y in (pairs if is_by_batch else [whole])
        ]
        return outcome(float(whole[0].mean()), float(sum(dices) / len(dices)))

    model, data = Net(lambda net, it: slow_to_start(net, it) - 3), images(201, 2)
    tuned = evalkit.tune(validate, vary={"batch_size": [32]})
    assert (tuned.settings.batch_size is None) == is_by_batch
    assert ("With other predictions" in " ".join(tuned.table.note)) == is_by_batch


def test_the_last_call_is_of_the_real_model(tmp_path):
    def validate():
        (tmp_path / "scores").write_text(f"{(found := score(model, data))['loss']:.4f}")
        return found

    model, data = Net(slow_to_start), images(201, 2)
    assert evalkit.tune(validate, vary={"batch_size": [32]}).settings.batch_size
    assert (tmp_path / "scores").read_text() == f"{score(model, data)['loss']:.4f}"


class Classifier:
    """In the manner of skorch: it holds its optimiser, and scores by way of `predict`."""

    def __init__(self):
        self.model = Net(slow_to_start)
        self.optimiser = torch.optim.SGD(self.model.parameters(), 0.1)

    @torch.no_grad()
    def outputs(self, data):
        return [self.model(it) for it, _ in data]

    def predict(self, data):
        return self.outputs(data)

    def score(self, data):
        return float(torch.cat(self.predict(data)).mean())


def test_the_tuned_function_validates_though_it_could_train_and_predicts():
    net, data = Classifier(), images(201, 2)
    tuned = evalkit.tune(lambda: net.score(data), vary={"batch_size": [32]})
    with evalkit.faster(tuned.settings) as run:
        net.score(data)
        labels = net.predict(data)
    assert "batch_size" in used(run) and len(labels) == 101
