"""`tune` on models that take time on a fake clock, so that the best settings are known."""

import functools
import io
import math
import random
import types

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import Total
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

from evalkit import InputError, Settings, evaluate, tune
from evalkit.base import clock as the_clock
from evalkit.batches.lengths import find_length, sizes_in
from evalkit.changes.catalog import precision
from evalkit.metrics import AUROC, Mean, PerBatch

ERROR = {"error": Mean(lambda output, target: (output[:, 0] - target).abs())}
BLIND = {"blind": Mean(lambda output, target: target)}
MEAN_OF_MEANS = {"loss": PerBatch(lambda _, target: target.mean(), lambda it: sum(it) / len(it))}


def takes(seconds):
    the_clock.now.__self__.pass_(seconds)


@pytest.fixture(autouse=True)
def seeded(clock, one_thread):
    torch.manual_seed(0)


class Pooling(nn.Module):
    """Each call costs 0.1 s, and each token, with padding, 0.4 ms."""

    def __init__(self, masks=True, most_tokens=math.inf):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 1)
        self.masks, self.most_tokens = masks, most_tokens

    def forward(self, ids):
        if ids.numel() > self.most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        takes(0.1 + ids.numel() * 4e-4)
        mask = (ids > 0 if self.masks else ids >= 0)[..., None]
        return self.head((self.table(ids) * mask).sum(1) / mask.sum(1))


def padded(samples):
    ids = pad_sequence([torch.as_tensor(it) for it, _ in samples], True)
    return ids, torch.tensor([target for _, target in samples])


def texts(count=256, width=None, size=32, collate=padded):
    draw = random.Random(0)
    sizes = [draw.choice([8] * 7 + [120]) for _ in range(count)]
    rows = [[1 + n % 49 for n in range(at, at + size)] for at, size in enumerate(sizes)]
    rows = [row + [0] * (width - len(row)) if width else row for row in rows]
    return DataLoader([(row, draw.random()) for row in rows], size, collate_fn=collate)


class Waiting(nn.Linear):
    """Each call costs the same, and half of that in bf16."""

    def __init__(self, seconds=0.2):
        super().__init__(4, 1)
        self.seconds = seconds

    def forward(self, inputs):
        takes(self.seconds / (1 + torch.is_autocast_enabled("cpu")))
        return super().forward(inputs)


def table(count=160, size=8, kind=DataLoader, **options):
    return kind(TensorDataset(torch.rand(count, 4), torch.rand(count) + 2), size, **options)


def words(tuned):
    return " ".join(repr(tuned).split())


def test_it_sorts_mixed_lengths_and_its_code_does_the_same():
    model, loader = Pooling().train(), texts(640)
    tuned = tune(model, loader, ERROR, vary=["sort_by", "batch_size"])
    assert model.training
    assert repr(tuned.options["settings"].sort_by) == "lambda sample: len(sample[0])"
    before, after = (evaluate(model, loader, ERROR, **it) for it in ({}, tuned.options))
    assert after.metrics == approx(before.metrics, rel=1e-5)
    assert after.profile.wall == approx(tuned.seconds, rel=0.01)
    rows = tuned.table
    columns = ["change", "seconds", "speedup", "score_change", "memory", "kept", "note"]
    assert list(rows.columns) == columns and rows.change[0] == "baseline"
    assert rows.speedup[rows.kept].item() == approx(before.profile.wall / after.profile.wall, 0.01)
    assert "with the same scores on all the data" in tuned.verdict
    assert "sorted" in tuned._repr_html_() and len(tuned.plot().patches) == len(rows)
    plt.close()

    names = {"model": model, "loader": loader}
    exec(tuned.code, names)
    own = evaluate(model, names["loader"], ERROR)
    assert (own.metrics, own.batches) == (after.metrics, after.batches)


def test_batches_of_one_are_sorted_as_they_grow():
    tuned = tune(Pooling(), texts(200, size=1), ERROR, vary=["sort_by", "batch_size"])
    assert tuned.options["settings"].sort_by and tuned.options["settings"].batch_size >= 16


def test_a_loader_that_already_groups_lengths_is_not_credited_to_sorting():
    loader = texts()
    loader.dataset.sort(key=lambda sample: -len(sample[0]))
    tuned = tune(Pooling(), loader, ERROR, vary=["sort_by"])
    assert tuned.options == {} and "keep your settings" in tuned.verdict


def test_small_gains_from_size_to_size_add_up():
    class Cached(Waiting):
        """Each halving, down to 4, wins only 4%."""

        def forward(self, inputs):
            takes(len(inputs) * 0.004 * 1.04 ** abs(math.log2(len(inputs) / 4)))
            return super().forward(inputs)

    tuned = tune(Cached(0), table(512, 128), ERROR, vary=["batch_size"])
    assert tuned.options["settings"].batch_size == 4


def test_a_change_that_was_first_seen_in_a_slow_moment_still_gets_its_race():
    class Disturbed(Waiting):
        since = math.inf

        def forward(self, inputs):
            if len(inputs) > 8:
                self.since = min(self.since, the_clock.now())
                takes(0.26 if the_clock.now() < self.since + 1.8 else 0)
            return super().forward(inputs)

    tuned = tune(Disturbed(), table(1600), ERROR, vary={"batch_size": [16]})
    assert tuned.options["settings"].batch_size == 16


# A sample can reject a change, and only the whole can accept it.


@pytest.mark.parametrize("vary", [["sort_by"], ["batch_size"], {"batch_size": [1, 64]}])
def test_a_model_that_ignores_its_mask_is_caught_though_the_score_stays(vary):
    tuned = tune(Pooling(masks=False), texts(), BLIND, tolerance=0.1, vary=vary)
    assert tuned.options == {} and "depends on how far it is padded" in tuned.verdict
    assert "The outputs change by" in tuned.table.note[1]


def test_a_mean_of_means_is_caught_though_all_but_one_batch_are_full():
    tuned = tune(Waiting(), table(161), MEAN_OF_MEANS, vary={"batch_size": [16]})
    assert tuned.options == {} and "depends on where the batches end" in tuned.verdict


@pytest.mark.parametrize("seconds", [None, 30])
def test_a_few_odd_samples_anywhere_in_the_data_are_caught(seconds):
    def predict(model, batch):
        return model(batch[0]) / batch[0].max().clamp(min=1)

    loader = table(400)
    loader.dataset.tensors[0][3] = 50
    vary = {"batch_size": [64]}
    tuned = tune(Waiting(), loader, ERROR, vary=vary, predict=predict, seconds=seconds)
    assert tuned.options == {"predict": predict} and "on all the data" in tuned.table.note[1]


def test_what_the_whole_rejects_does_not_cost_the_other_changes():
    listed = {"last": PerBatch(lambda _, target: target, lambda it: torch.cat(it)[200:].sum())}
    tuned = tune(Pooling(), texts(size=2), listed, vary=["sort_by", "batch_size"])
    assert "'last', or the model on a few samples, depends on the order" in tuned.verdict
    assert tuned.options["settings"].sort_by is None and tuned.options["settings"].batch_size


def test_a_size_that_does_not_fit_the_longest_sample_gives_way_to_the_next():
    samples = [([1] * 2, 0.0)] * 400
    samples[7] = ([2] * 100, 0.0)
    loader, model = DataLoader(samples, 4, collate_fn=padded), Pooling(most_tokens=1600)
    tuned = tune(model, loader, ERROR, vary={"batch_size": [16, 32]})
    assert tuned.options == {"settings": Settings(batch_size=16)}
    assert tuned.table.note[2] == "It ran out of memory."


def test_nothing_is_kept_that_there_is_no_time_to_check():
    began = the_clock.now()
    tuned = tune(Waiting(), table(8000), ERROR, vary=["batch_size"], seconds=20)
    assert tuned.options == {} and the_clock.now() - began < 21
    assert "times as fast, but nothing is kept" in tuned.verdict and "3 min" in tuned.verdict
    assert tuned.seconds == approx(200)


def test_without_a_limit_the_check_takes_as_long_as_it_needs():
    tuned = tune(Waiting(1), table(1600), ERROR, vary={"batch_size": [32]})
    assert tuned.options["settings"].batch_size == 32 and tuned.seconds == approx(50)


def test_ctrl_c_names_the_best_so_far_and_keeps_nothing_unchecked():
    def predict(model, batch):
        if (batch[0] == 50).any():
            raise KeyboardInterrupt
        return model(batch[0])

    loader = table(4000)
    loader.dataset.tensors[0][-1] = 50
    tuned = tune(Waiting(), loader, ERROR, vary={"batch_size": [32]}, predict=predict)
    assert tuned.options == {"predict": predict}
    assert (
        "batch_size=32, validation looks 4.0 times" in tuned.verdict and "Ctrl-C" in tuned.verdict
    )


def test_ctrl_c_in_the_search_is_not_taken_for_a_lack_of_time():
    def predict(model, batch):
        if len(batch[0]) > 8:
            raise KeyboardInterrupt
        return model(batch[0])

    tuned = tune(Waiting(), table(), ERROR, vary={"batch_size": [32]}, predict=predict)
    assert "Ctrl-C" in tuned.verdict and "seconds=" not in words(tuned)


def test_a_metric_may_fail_on_a_few_batches():
    def needs_all(parts):
        return torch.cat(parts).view(400).double().sum()

    metrics = {"all": PerBatch(lambda _, target: target, needs_all)}
    assert tune(Waiting(), table(400), metrics, vary={"batch_size": [32]}).options


def test_rare_positives_are_no_obstacle():
    loader = DataLoader(TensorDataset(torch.rand(400, 4), torch.arange(400) == 3), 8)
    assert tune(Waiting(), loader, {"auroc": AUROC()}, vary={"batch_size": [32]}).options


def test_a_random_model_is_not_blamed_for_its_mask():
    def predict(model, batch):
        return model(batch[0]) + torch.rand(len(batch[0]), 1)

    tuned = tune(Pooling(), texts(), ERROR, vary=["sort_by"], predict=predict)
    assert tuned.options == {"predict": predict} and "from run to run" in tuned.verdict


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("layout", ["flattened", "sorted by the collate function"])
def test_outputs_without_a_row_for_each_sample_are_compared_too(layout, masks):
    def predict(model, batch):
        return (model(batch[0])[:, None] + model.table(batch[0])).flatten(0, 1)

    def longest_first(samples):
        return padded(sorted(samples, key=lambda sample: -len(sample[0])))

    loader = texts(collate=padded if layout == "flattened" else longest_first)
    options = {"predict": predict} if layout == "flattened" else {}
    tuned = tune(Pooling(masks), loader, BLIND, vary=["sort_by"], **options)
    assert ("settings" in tuned.options) == masks != ("how far it is padded" in tuned.verdict)


def test_outputs_that_cannot_be_compared_do_not_agree():
    def predict(model, batch):
        return model(batch[0]).mean()

    tuned = tune(Waiting(), table(), BLIND, vary={"batch_size": [32]}, predict=predict)
    assert "settings" not in tuned.options and "cannot be compared" in tuned.verdict


def test_a_model_that_squeezes_can_be_tuned():
    rows = {"rows": Mean(lambda output, target: output[: len(target)])}
    options = {"predict": lambda model, batch: model(batch[0]).squeeze()}
    assert (
        "settings" in tune(Waiting(), table(), rows, vary={"batch_size": [32]}, **options).options
    )


@pytest.mark.parametrize(
    ("tolerance", "kept"),
    [(None, False), (1e-9, False), (0.05, True), ({"error": 0.05}, True), ({"blind": 1}, False)],
)
def test_lower_precision_is_shown_and_kept_only_within_a_tolerance(tolerance, kept, monkeypatch):
    monkeypatch.setattr(precision, "cpu_features", lambda: ("bf16",))
    tuned = tune(Waiting(), table(), ERROR | BLIND, tolerance=tolerance, vary="precision")
    row = tuned.table.iloc[1]
    assert (row.change, row.kept, bool(tuned.options)) == ("bf16", kept, kept)
    assert row.speedup == approx(2) and row.score_change > 0 and "The outputs change by" in row.note
    assert ("needs tolerance=" in tuned.verdict) != kept
    assert ("bf16-mixed" in tuned.code and "bf16=True" in tuned.code) == kept


def test_a_trial_that_fails_is_a_row_with_a_note():
    loader = DataLoader([(torch.ones(1 + n).long(), 0.0) for n in range(30)], 1)
    tuned = tune(Pooling(), loader, ERROR, vary=["batch_size"])
    assert tuned.options == {} and "It failed: RuntimeError: stack" in tuned.table.note[1]


def test_padding_to_a_fixed_length_is_noticed():
    tuned = tune(Pooling(), texts(96, width=128), ERROR, vary=["sort_by"])
    assert "Every sample is padded to 128" in tuned.verdict and "pad_sequence" in tuned.verdict


# Trying leaves no trace, and what is printed is what was measured.


def test_the_model_the_data_and_every_generator_are_as_they_were():
    def collate(samples):
        read.append(own.random())
        return default_collate(samples)

    def state():
        generators = torch.get_rng_state(), loader.generator.get_state()
        tensors = (*model.state_dict().values(), *loader.dataset.tensors, *generators)
        return [it.tolist() for it in tensors], own.bit_generator.state, read[:], random.getstate()

    read, own = [], np.random.default_rng(0)
    model = nn.Sequential(Waiting(), torch.ao.quantization.FakeQuantize())
    loader = table(collate_fn=collate, shuffle=True, generator=torch.Generator())
    before = state()
    tune(model, loader, ERROR, vary=["batch_size"], predict=lambda it, batch: it(batch[0].mul_(2)))
    assert state() == before


def test_a_model_that_calibrates_on_its_first_batch_is_checked_from_its_own_state():
    class Calibrating(Waiting):
        mean = None

        def forward(self, inputs):
            self.mean = inputs.mean() if self.mean is None else self.mean
            return super().forward(inputs - self.mean)

    assert tune(Calibrating(), table(), ERROR, vary={"batch_size": [32]}).options == {}


def test_the_code_keeps_a_loaders_subclass():
    class Flipping(DataLoader):
        def __iter__(self):
            return ((-x, y) for x, y in super().__iter__())

    names = {"model": Waiting(), "loader": table(kind=Flipping)}
    right = evaluate(*names.values(), ERROR).metrics
    exec(tune(*names.values(), ERROR, vary={"batch_size": [64]}).code, names)
    after = evaluate(names["model"], names["loader"], ERROR)
    assert after.batches == 3 and after.metrics == approx(right)


# It is timed as it will run.


@pytest.mark.parametrize("seconds", [None, 20])
@pytest.mark.parametrize("where", ["building the metrics", "starting the loader", "compute"])
def test_a_cost_of_each_pass_is_not_scaled_up(where, seconds):
    class Opening(DataLoader):
        def __iter__(self):
            takes(where == "starting the loader")
            yield from super().__iter__()

    def metrics():
        takes(where == "building the metrics")
        return {"m": PerBatch(lambda *_: 0, lambda _: takes(where == "compute") or 0.5)}

    job = Waiting(), table(1600, kind=Opening), metrics
    tuned = tune(*job, vary={"batch_size": [16]}, seconds=seconds)
    assert tuned.table.seconds.tolist() == approx([41, 21])


@pytest.mark.parametrize("size", [4, 8, 16])
def test_a_cold_first_call_counts_against_neither_way(size):
    class Cold(Waiting):
        is_warm = False

        def forward(self, inputs):
            takes(0 if self.is_warm else 5)
            self.is_warm = True
            return super().forward(inputs)

    tuned = tune(Cold(), table(), ERROR, vary={"batch_size": [size]})
    assert bool(tuned.options) == (size > 8) and tuned.seconds == approx(32 / max(size, 8))


@pytest.mark.parametrize("seconds", [None, 30])
def test_a_metrics_first_update_is_paid_once_in_a_pass(seconds):
    class Lazy(Total):
        is_loaded = False

        def update(self, output, target):
            takes(0 if self.is_loaded else 1)
            self.is_loaded = True

    job = Waiting(0.02), table(1600), {"m": Lazy()}
    tuned = tune(*job, vary={"batch_size": [64]}, seconds=seconds)
    assert tuned.table.seconds.tolist() == approx([5, 1.5]) and tuned.seconds == approx(1.5)


@pytest.mark.parametrize("holder", ["the dataset", "the system"])
def test_samples_that_one_trial_has_read_do_not_count_against_another(holder):
    class Keeping(TensorDataset):
        def __getitem__(self, index):
            takes(0 if self.was_read(index) else 0.003)
            return super().__getitem__(index)

    def was_read(index):
        known = index in read if holder == "the dataset" else pages.getbuffer()[index]
        read.add(index)
        pages.getbuffer()[index] = 1
        return known

    read, pages, dataset = set(), io.BytesIO(bytes(24_000)), Keeping(*table(24_000).dataset.tensors)
    dataset.was_read = was_read
    tuned = tune(Waiting(0.02), DataLoader(dataset, 16), ERROR, vary={"batch_size": [32, 64]})
    assert tuned.table.seconds.tolist() == approx([30, 15, 7.5])
    assert tuned.options["settings"].batch_size == 64 and not read


def test_reading_each_sample_to_sort_it_is_counted():
    class Slow(list):
        def __getitem__(self, index):
            takes(0.05)
            return super().__getitem__(index)

    loader = DataLoader(Slow(texts().dataset), 32, collate_fn=padded)
    tuned = tune(Pooling(), loader, ERROR, vary=["sort_by"], seconds=200)
    assert tuned.options == {} and tuned.table.speedup[1] < 1


def test_compiling_is_shown_with_the_passes_that_repay_it(monkeypatch):
    def compile_slowly(forward):
        return lambda inputs: takes(0.1 + 9 * compiler.pop("cold", 0)) or linear(inputs)

    model, compiler = Waiting(), {"cold": 1}
    linear = functools.partial(nn.Linear.forward, model)
    monkeypatch.setattr(torch, "compile", compile_slowly)
    tuned = tune(model, table(), ERROR, vary=["compile"])
    assert tuned.options["settings"].compile and "repaid after 5 passes" in tuned.verdict


def test_a_batch_that_would_overrun_the_time_is_not_started():
    tuned = tune(Pooling(), texts(640), ERROR, seconds=12, vary={"batch_size": [640]})
    assert "It was not tried, as a run may take" in tuned.table.note[1]


@pytest.mark.parametrize(("count", "kept"), [(40, True), (10**9, False)])
def test_a_stream_is_tuned_on_its_first_batches(count, kept):
    class Stream:
        def __iter__(self):
            return ((torch.ones(2, 4), torch.ones(2)) for _ in range(count))

    options = {"vary": {"precision": ["bf16"]}, "tolerance": 0.1, "seconds": 30}
    tuned = tune(Waiting(), Stream(), ERROR, **options)
    assert bool(tuned.options) == kept and "Other batches were not tried" in words(tuned)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["batchsize"]}, "must be one of batch_size"),
        ({"vary": {"batch_size": [0]}}, "whole number"),
        ({"tolerance": -1}, "relative"),
        ({"seconds": 0}, "more than 0"),
        ({"tolerance": {"eror": 0.1}}, "no such score. The names are error"),
        ({"length": 3}, "function of one sample"),
        ({"length": lambda sample: sample}, "must give a number"),
        ({"loader": iter([])}, "one-shot"),
        ({"loader": []}, "no batches"),
        ({"loader": [(0, 0)], "vary": ["batch_size"]}, "only a DataLoader"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        tune(**{"model": Waiting(0), "loader": table(), "metrics": ERROR, **options})


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda n: (torch.ones(n, 3), 0), "len(sample[0])"),
        (lambda n: (torch.ones(80, n), 0), "sample[0].shape[1]"),
        (lambda n: list(range(n)), "len(sample)"),
        (lambda n: {"text": "a" * n, "input_ids": [1] * n}, "len(sample['input_ids'])"),
        (lambda n: ["word " * n, 1], "len(sample[0])"),
        (lambda n: (torch.ones(3, 8, 8), n), None),
        (lambda n: {"image": torch.ones(3, 8, 8), "path": "a" * n}, None),
        (lambda n: types.SimpleNamespace(size=n), None),
    ],
)
def test_lengths_are_found(make, code):
    found = find_length([sizes_in(make(n)) for n in (3, 30, 10)])
    assert (found and repr(found).removeprefix("lambda sample: ")) == code


def test_a_model_that_fails_on_a_batch_of_one_is_tuned():
    class Squeezing(Waiting):
        def forward(self, inputs):
            return super().forward(inputs).squeeze()[:, None]

    tuned = tune(Squeezing(), table(), ERROR, vary={"batch_size": [40]})
    assert tuned.options["settings"].batch_size == 40


@pytest.mark.parametrize(("fixed", "each"), [(0, 0.01), (5, 0), (1, 0.01)])
def test_compute_is_projected_as_it_grows(fixed, each):
    def corpus(sizes):
        takes(fixed + each * sum(sizes))
        return 1.0

    metrics = {"corpus": PerBatch(lambda _, target: len(target), corpus)}
    tuned = tune(Waiting(0.05), table(4000), metrics, vary=[])
    assert tuned.seconds == approx(500 * 0.05 + fixed + 4000 * each, rel=0.02)


def test_a_short_stream_is_counted():
    class Stream:
        def __iter__(self):
            return iter(table())

    tuned = tune(Waiting(0.001), Stream(), ERROR, vary={"prefetch": [2]})
    assert tuned.table.seconds.tolist() == approx([0.02, 0.02])


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_sampler_may_give_any_kind_of_integer(kind):
    own = texts()
    loader = DataLoader(own.dataset, 32, sampler=kind(range(256)), collate_fn=padded)
    assert tune(Pooling(), loader, ERROR, vary=["sort_by"]).options["settings"].sort_by


def test_a_loader_that_makes_its_own_batches_is_timed_as_it_is():
    class Slicing(DataLoader):
        def __iter__(self):
            return zip(*(it.split(8) for it in self.dataset.tensors), strict=True)

    tuned = tune(Waiting(), table(kind=Slicing), ERROR)
    assert tuned.seconds == approx(20 * 0.2) and not tuned.options
    assert "Slicing does not give the batches" in words(tuned)


def test_a_metric_that_draws_its_own_numbers_is_named():
    draw = np.random.default_rng(0)
    metrics = {"boot": PerBatch(lambda *_: 0, lambda _: draw.random())}
    tuned = tune(Waiting(), table(), metrics, vary={"batch_size": [40]})
    assert "'boot' gives other scores for the same outputs" in tuned.verdict


def test_by_default_there_is_time_for_batches_that_take_seconds():
    tuned = tune(Waiting(20.0), table(), ERROR, vary={"batch_size": [16]})
    assert tuned.options["settings"].batch_size == 16


def test_a_search_that_ran_out_of_time_does_not_call_the_settings_good():
    tuned = tune(Waiting(20.0), table(), ERROR, vary={"batch_size": [16]}, seconds=60)
    assert not tuned.options and "ended before it found a gain" in tuned.verdict


@pytest.mark.parametrize("odd", [0, 301, 639])
def test_a_sample_that_has_no_length_costs_only_the_sorting(odd):
    loader = texts(640, size=4, collate=lambda samples: padded(list(filter(None, samples))))
    loader.dataset[odd], model = None, Pooling()
    model.register_forward_hook(lambda *_: takes(1))
    tuned = tune(model, loader, ERROR, vary=["sort_by", "batch_size"])
    assert tuned.options["settings"].batch_size > 4 and not tuned.options["settings"].sort_by
    plain = evaluate(model, loader, ERROR).metrics
    assert evaluate(model, loader, ERROR, **tuned.options).metrics == approx(plain)


def test_a_loader_for_one_rank_is_tuned_on_that_ranks_samples():
    dataset = table(640).dataset
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 8, 0))
    assert tune(Waiting(), loader, ERROR, vary=[]).seconds == approx(20 * 0.2, rel=0.1)
