"""`tune` on models whose cost is a sleep, so that the best settings are known."""

import functools
import math
import random
import re
import time
import types

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import evalkit
from evalkit import InputError, evaluate, tune
from evalkit.changes import speed_ups
from evalkit.metrics import Mean, PerBatch
from evalkit.trials.outputs import Outputs
from evalkit.trials.tuning import noise
from evalkit.trials.tuning.lengths import find_length
from evalkit.trials.tuning.samples import Samples
from evalkit.workshop.stand_ins import SlowMetric

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]
ERROR = {"error": Mean(lambda output, target: (output[:, 0] - target).abs())}


class Pooling(nn.Module):
    """Each call costs 1 ms, and each token, with padding, 8 us."""

    def __init__(self, masks=True, most_tokens=math.inf):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 1)
        self.masks, self.most_tokens = masks, most_tokens

    def forward(self, ids):
        if ids.numel() > self.most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        time.sleep(0.001 + ids.numel() * 8e-6)
        mask = (ids > 0 if self.masks else ids >= 0)[..., None]
        return self.head((self.table(ids) * mask).sum(1) / mask.sum(1))


def padded(samples):
    ids = pad_sequence([torch.as_tensor(it) for it, _ in samples], True)
    return ids, torch.tensor([target for _, target in samples])


def texts(count=640, width=None):
    draw = random.Random(0)
    sizes = [draw.choice([8] * 7 + [120]) for _ in range(count)]
    rows = [[1 + n % 49 for n in range(at, at + size)] for at, size in enumerate(sizes)]
    rows = [row + [0] * (width - len(row)) if width else row for row in rows]
    return DataLoader([(row, draw.random()) for row in rows], 32, collate_fn=padded)


class Waiting(nn.Linear):
    """Each call costs the same, and half of that in bf16."""

    def __init__(self, seconds=0.004):
        super().__init__(4, 1)
        self.seconds = seconds

    def forward(self, inputs):
        time.sleep(self.seconds / (1 + torch.is_autocast_enabled("cpu")))
        return super().forward(inputs)


def table(count=400, size=8):
    return DataLoader(TensorDataset(torch.rand(count, 4), torch.rand(count) + 2), size)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_it_sorts_mixed_lengths_and_predicts_the_whole():
    model, loader = Pooling().train(), texts(3200)
    state, began = torch.get_rng_state(), time.monotonic()
    tuned = tune(model, loader, ERROR, seconds=10, vary=["sort_by", "batch_size"])
    assert time.monotonic() - began < 11
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert repr(tuned.options["settings"].sort_by) == "lambda sample: len(sample[0])"
    before, after = (evaluate(model, loader, ERROR, **it) for it in ({}, tuned.options))
    assert after.metrics == approx(before.metrics, rel=1e-5)
    assert after.profile.wall == approx(tuned.seconds, rel=0.5)
    rows = tuned.table
    columns = ["change", "seconds", "speedup", "score_change", "memory", "kept", "note"]
    assert list(rows.columns) == columns and rows.change[0] == "baseline"
    assert rows.speedup[rows.kept].item() > 2.5 and "with the same scores" in tuned.verdict
    assert "random" in repr(tuned) and "sorted" in tuned._repr_html_()
    assert len(tuned.plot().patches) == len(rows)

    names = {"model": model, "loader": loader}
    exec(tuned.code, names)
    own = evaluate(model, names["loader"], ERROR)
    assert (own.metrics, own.batches) == (after.metrics, after.batches)


def test_a_loader_that_already_groups_lengths_is_not_credited_to_sorting():
    loader = texts()
    loader.dataset.sort(key=lambda sample: len(sample[0]))
    assert tune(Pooling(), loader, ERROR, seconds=6, vary=["sort_by"]).options == {}


def test_a_model_that_ignores_its_mask_is_caught_though_the_score_stays():
    blind = {"blind": Mean(lambda output, target: target)}
    tuned = tune(Pooling(masks=False), texts(), blind, seconds=5, tolerance=0.1, vary=["sort_by"])
    assert tuned.options == {} and "depends on how far it is padded" in tuned.verdict
    assert "The outputs change by" in tuned.table.note[1]


def test_a_mean_of_means_is_caught_though_the_drawn_batches_are_full():
    means = {
        "loss": PerBatch(lambda out, y: (out[:, 0] - y).abs().mean(), lambda it: sum(it) / len(it))
    }
    tuned = tune(Waiting(), table(4001), means, seconds=4, vary=["batch_size"])
    assert tuned.options == {} and "'loss' depends on where the batches end" in tuned.verdict


def test_a_metric_that_minds_the_order_keeps_it():
    listed = {"all": PerBatch(lambda output, target: output[:, 0], torch.cat)}
    tuned = tune(Pooling(), texts(), listed, seconds=8, vary=["sort_by", "batch_size"])
    assert "'all' depends on the order" in tuned.verdict
    assert tuned.options.get("settings", evalkit.Settings()).sort_by is None
    assert tuned.table.change.str.fullmatch(r"batch_size=\d+").any()


def test_a_random_model_is_not_blamed_for_its_mask():
    def predict(model, batch):
        return model(batch[0]) + torch.rand(len(batch[0]), 1)

    tuned = tune(Pooling(), texts(), ERROR, seconds=4, vary=["sort_by"], predict=predict)
    assert tuned.options == {"predict": predict} and "from run to run" in tuned.verdict


@pytest.mark.parametrize(("tolerance", "kept"), [(None, False), (1e-9, False), (0.05, True)])
def test_lower_precision_is_shown_and_kept_only_within_a_tolerance(tolerance, kept, monkeypatch):
    monkeypatch.setattr(speed_ups, "cpu_features", lambda: ("bf16",))
    tuned = tune(Waiting(0.02), table(100), ERROR, seconds=8, tolerance=tolerance, vary="precision")
    row = tuned.table.iloc[1]
    assert (row.change, row.kept, bool(tuned.options)) == ("bf16", kept, kept)
    assert row.speedup > 1.4 and row.score_change > 0 and "The outputs change by" in row.note
    assert ("needs tolerance=" in tuned.verdict) != kept
    assert ("bf16-mixed" in tuned.code and "bf16=True" in tuned.code) == kept


def test_a_size_that_does_not_fit_the_longest_samples_is_a_row_with_a_note():
    samples = [([1] * 2, 0.0)] * 4000
    samples[7:9] = [([1] * 3, 0.0), ([2] * 100, 0.0)]
    samples[::5] = [([3, 2, 1, 4], 1.0)] * 800
    loader, model = DataLoader(samples, 4, collate_fn=padded), Pooling(most_tokens=1600)
    tuned = tune(model, loader, ERROR, seconds=6, vary={"batch_size": [16, 64]})
    assert tuned.options["settings"].batch_size == 16
    assert tuned.table.note[2] == "It ran out of memory on the longest samples."
    assert evaluate(model, loader, ERROR, **tuned.options).samples == 4000


class Generating(Pooling):
    """Its fixed cost is so high that a trial can only afford a batch or two."""

    def forward(self, ids):
        time.sleep(0.2)
        return super().forward(ids)


def few_at_a_time(count=128):
    return DataLoader(texts(count).dataset, 8, collate_fn=padded)


def test_a_slow_model_gets_batches_larger_than_the_drawn_samples():
    tuned = tune(Generating(), few_at_a_time(), ERROR, seconds=12, vary=["batch_size"])
    assert tuned.options["settings"].batch_size >= 64
    assert "Larger batches were timed on more samples" in " ".join(repr(tuned).split())
    result = evaluate(Generating(), few_at_a_time(), ERROR, **tuned.options)
    assert result.profile.wall == approx(tuned.seconds, rel=0.3)


def test_a_sweep_that_could_go_on_leaves_time_to_check_its_best():
    tuned = tune(Generating(), few_at_a_time(20_000), ERROR, seconds=8, vary=["batch_size"])
    assert tuned.options["settings"].batch_size >= 32


@pytest.mark.parametrize("vary", [["batch_size"], {"batch_size": [32]}, {"batch_size": [32, 4]}])
def test_a_size_that_cannot_split_the_drawn_samples_is_checked_on_more(vary):
    blind = {"blind": Mean(lambda output, target: target)}
    loader = DataLoader([([1] * (1 + n % 9), 0.0) for n in range(128)], 8, collate_fn=padded)
    tuned = tune(Generating(masks=False), loader, blind, seconds=8, vary=vary)
    assert tuned.options == {} and "depends on how far it is padded" in tuned.verdict


def test_a_mean_of_means_is_caught_though_every_drawn_sample_has_one_score():
    loader = DataLoader([([1], 0.0)] * 256, 8, collate_fn=padded)
    drawn = {index for batch in first_batches(loader, 2) for index in batch}
    loader.dataset[:] = [([1], float(n not in drawn)) for n in range(256)]
    means = {"it": PerBatch(lambda _, target: target.mean(), lambda it: sum(it) / len(it))}
    tuned = tune(Generating(), loader, means, seconds=10, vary={"batch_size": [32]})
    assert tuned.options == {} and "depends on where the batches end" in tuned.verdict


def first_batches(loader, count):
    (samples := Samples(loader)).draw(count)
    return samples.plan


def test_a_later_fault_takes_back_a_size_that_passed():
    def predict(model, batch):
        return model(batch[0]) + (len(batch[0]) == 2)

    loader, vary = table(401), {"batch_size": [32, 2]}
    tuned = tune(Waiting(), loader, ERROR, seconds=20, vary=vary, predict=predict)
    assert tuned.table.speedup[1] > 2 and tuned.options == {"predict": predict}


@pytest.mark.parametrize("seconds", [2, 3, 4])
def test_running_out_of_time_keeps_no_size_that_was_not_seen_to_fit(seconds):
    samples = [([1] * (2 + n % 2), 0.0) for n in range(4000)]
    samples[7] = ([2] * 100, 0.0)
    model, loader = Generating(most_tokens=900), DataLoader(samples, 8, collate_fn=padded)
    assert tune(model, loader, ERROR, seconds=seconds, vary=["batch_size"]).options == {}


def test_a_batch_that_would_overrun_the_time_is_not_started():
    loader = DataLoader(Slow(*table(20_000).dataset.tensors), 8)
    tuned = tune(Waiting(), loader, ERROR, seconds=4, vary={"batch_size": [10_000]})
    assert "It was not tried, as a run may take" in tuned.table.note[1]


def test_overlap_shows_for_batches_larger_than_the_drawn_samples():
    loader, vary = DataLoader(Slow(*table(4000).dataset.tensors), 4), {"batch_size": [64]}
    tuned = tune(Waiting(0.13), loader, ERROR, seconds=15, vary=vary | {"prefetch": None})
    assert tuned.options == {"prefetch": 2, "settings": evalkit.Settings(batch_size=64)}


def test_small_gains_from_size_to_size_add_up():
    class Cached(Waiting):
        """Each halving, down to 4, wins only 8%."""

        def forward(self, inputs):
            time.sleep(len(inputs) * 0.002 * 1.08 ** abs(math.log2(len(inputs) / 4)))
            return super().forward(inputs)

    tuned = tune(Cached(0), table(2560, 128), ERROR, seconds=15, vary=["batch_size"])
    assert tuned.options["settings"].batch_size <= 32


def test_ctrl_c_in_a_sweep_gives_its_best_size():
    def predict(model, batch):
        if len(batch[0]) > 40:
            raise KeyboardInterrupt
        return model(batch[0])

    tuned = tune(Waiting(), table(), ERROR, seconds=20, vary=["batch_size"], predict=predict)
    assert tuned.options["settings"].batch_size == 32 and "Ctrl-C" in tuned.verdict


@pytest.mark.parametrize("masks", [True, False])
def test_a_flattened_output_is_compared_too(masks):
    def predict(model, batch):
        return (model(batch[0])[:, None] + model.table(batch[0])).flatten(0, 1)

    blind, vary = {"blind": Mean(lambda output, target: target)}, ["sort_by", "batch_size"]
    tuned = tune(Pooling(masks), texts(), blind, seconds=5, vary=vary, predict=predict)
    assert ("settings" in tuned.options) == masks and "could not be compared" not in tuned.verdict
    assert ("depends on how far it is padded" in tuned.verdict) != masks


def test_the_verdict_says_when_only_the_scores_could_be_compared():
    def predict(model, batch):
        return model(batch[0]).long().repeat(3, 1)

    blind = {"blind": Mean(lambda output, target: target)}
    tuned = tune(Waiting(), table(), blind, seconds=3, vary={"batch_size": [32]}, predict=predict)
    assert "their outputs could not be compared" in tuned.verdict


@pytest.mark.parametrize("masks", [True, False])
def test_a_collate_function_that_sorts_is_no_fault_of_the_models(masks):
    def longest_first(samples):
        return padded(sorted(samples, key=lambda sample: -len(sample[0])))

    loader = DataLoader(texts().dataset, 32, collate_fn=longest_first)
    blind = {"blind": Mean(lambda output, target: target)}
    tuned = tune(Pooling(masks), loader, blind, seconds=5, vary=["sort_by", "batch_size"])
    assert bool(tuned.options) == masks != ("how far it is padded" in tuned.verdict)


def test_a_sample_that_cannot_be_collated_rules_out_every_size():
    data = [(torch.ones(4), 0.0) for _ in range(400)]
    sizes = []

    def collate(samples):
        sizes.append(len(samples))
        return default_collate(samples + [(torch.ones(3), 0.0)] * (len(samples) > 16))

    loader = DataLoader(data, 1, collate_fn=collate)
    tuned = tune(Waiting(0.002), loader, ERROR, seconds=8, vary={"batch_size": [8, 32]})
    assert tuned.options == {} and "later trial" in tuned.table.note[1] and 32 in sizes


def test_a_model_that_squeezes_gets_no_batch_of_one_for_its_baseline():
    rows = {"rows": Mean(lambda output, target: target * len(output))}
    options = {"predict": lambda model, batch: model(batch[0]).squeeze(), "vary": ["prefetch"]}
    assert tune(Waiting(), table(400, 2), rows, seconds=1, **options).table.seconds[0] > 0


def test_a_trial_that_fails_is_a_row_with_a_note():
    loader = DataLoader([(torch.ones(1 + n % 3).long(), 0.0) for n in range(60)], 1)
    tuned = tune(Pooling(), loader, ERROR, seconds=3, vary=["batch_size"])
    assert tuned.options == {} and "It failed: RuntimeError: stack" in tuned.table.note[1]


def test_padding_to_a_fixed_length_is_noticed():
    tuned = tune(Pooling(), texts(96, width=128), ERROR, seconds=2, vary=["sort_by"])
    assert "Every sample is padded to 128" in tuned.verdict and "pad_sequence" in tuned.verdict


class Slow(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


def test_the_profile_decides_what_is_tried():
    loader = DataLoader(Slow(*table(2000).dataset.tensors), 8)
    tuned = tune(Waiting(0.016), loader, ERROR, seconds=10, vary=["prefetch"])
    assert tuned.options == {"prefetch": 2}
    batches = [(torch.ones(2, 4), torch.tensor([n])) for n in range(300)]
    tuned = tune(Waiting(0.01), batches, {"m": SlowMetric(0.01)}, seconds=10)
    assert tuned.options["strategy"] in ("thread", "process")
    assert not tuned.table.change.str.contains("batch_size|prefetch|compile").any()
    assert "Other batches were not tried" in " ".join(repr(tuned).split())


def test_compiling_is_shown_with_the_passes_that_repay_it(monkeypatch):
    wait = functools.cache(lambda: time.sleep(1))

    def compile_slowly(forward):
        return lambda inputs: wait() or nn.Linear.forward(forward.__self__, inputs)

    monkeypatch.setattr(torch, "compile", compile_slowly)
    tuned = tune(Waiting(0.02), table(80), ERROR, seconds=20, vary=["compile"])
    assert tuned.options["settings"].compile
    assert any(f"repaid after {count} passes" in tuned.verdict for count in range(4, 8))


def test_compiling_is_counted_though_its_batches_are_timed_on_other_samples(monkeypatch):
    wait = functools.cache(lambda: time.sleep(1))

    def compile_slowly(forward):
        return lambda inputs: wait() or nn.Linear.forward(forward.__self__, inputs)

    monkeypatch.setattr(torch, "compile", compile_slowly)
    vary = {"batch_size": [128], "compile": None}
    tuned = tune(Waiting(0.1), table(1280), ERROR, seconds=15, vary=vary)
    assert re.search(r"Compiling takes (0\.9|1\.)\d+ s", tuned.verdict)


def test_ctrl_c_gives_the_best_so_far():
    def predict(model, batch):
        if len(batch[0]) > 40:
            raise KeyboardInterrupt
        return model(batch[0])

    vary = {"batch_size": [32, 64]}
    tuned = tune(Waiting(), table(), ERROR, seconds=20, vary=vary, predict=predict)
    assert tuned.options["settings"].batch_size == 32 and "Ctrl-C" in tuned.verdict
    assert tuned.table.note[2] == "It was cut short."


def test_a_stream_is_tuned_on_its_first_batches():
    class Stream:
        def __iter__(self):
            return ((torch.ones(2, 4), torch.tensor([n])) for n in range(10**9))

    tuned = tune(Waiting(0.01), Stream(), {"m": SlowMetric(0.01)}, seconds=8, vary="strategy")
    assert "strategy" in tuned.options and "These batches should take" in tuned.verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["batchsize"]}, "must be one of batch_size"),
        ({"vary": {"batch_size": [0]}}, "whole number"),
        ({"tolerance": -1}, "relative"),
        ({"seconds": 0}, "more than 0"),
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
        (lambda n: types.SimpleNamespace(size=n), None),
    ],
)
def test_lengths_are_found(make, code):
    found = find_length([make(n) for n in (3, 30, 10)])
    assert (found and repr(found).removeprefix("lambda sample: ")) == code


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_outputs_for_each_token_line_up_under_any_padding(side, wrong, dtype):
    def outputs(groups, shift):
        kept = Outputs(range(4))
        for group in groups:
            rows = [torch.arange(1, 3 + 2 * n).to(dtype) + shift for n in group]
            values = pad_sequence(rows, True, padding_side=side)
            noise = (values == 0) * len(group) * dtype.is_floating_point
            kept.add(
                group, {"attention_mask": values != 0}, {"logits": values + noise, "loss": 1.0}
            )
        return kept

    change = outputs([[3], [2, 1, 0]], wrong).change_from(outputs([[0, 3], [1, 2]], 0))
    assert change > 0.1 if wrong else change == 0


def test_noise_alone_is_seldom_taken_for_a_gain():
    draw = random.Random(0)

    def kept(gain):
        gains = []
        while True:
            gains.append(gain * draw.lognormvariate(0, 0.08))
            if (answer := noise.is_faster(gains, len(gains) == noise.MOST_PAIRS)) is not None:
                return answer

    assert sum(kept(1.0) and kept(1.0) for _ in range(2000)) < 20  # a trial, and its confirmation
    assert sum(kept(1.25) for _ in range(200)) > 195


def test_the_text_demo_loads_a_model_from_a_folder(tmp_path):
    import transformers as hf

    from evalkit.workloads import text

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "of", "a"]
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    config = hf.DistilBertConfig(vocab_size=9, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    hf.DistilBertForMaskedLM(config).save_pretrained(tmp_path)
    job = text.load(70, name=str(tmp_path))
    settings = evalkit.Settings(batch_size=5, sort_by=lambda sample: len(sample["input_ids"]))
    assert job.run(settings=settings).metrics == approx(job.run().metrics, rel=1e-5)
    assert job.run().samples == 70
