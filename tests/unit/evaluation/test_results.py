"""`cases`, `versus`, and saved results."""

import dataclasses
import json
import math

import matplotlib.pyplot as plt
import msgspec
import numpy as np
import pytest
import torch
from helpers import ROOT
from scipy import stats
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from evalkit import EvalkitWarning, InputError, Profile, Result, Settings, evaluate
from evalkit.metrics import AUROC, Apply, Classification, Dice, Mean, PerBatch

pytestmark = pytest.mark.filterwarnings("ignore::evalkit.EvalkitWarning")
IDS = {"ids": lambda batch: batch[2], "truth": lambda batch: batch[1]}


def same(inputs):
    return inputs


def masks(count=30, noise=0.2, seed=0, **options):
    random = torch.Generator().manual_seed(seed)
    truth = torch.randint(3, (count, 9, 9), generator=torch.Generator().manual_seed(9))
    truth[3] = 0
    output = (truth + (torch.rand(truth.shape, generator=random) < noise)) % 3
    rows = zip(output, truth, (f"{at:03}" for at in range(count)), strict=True)
    return DataLoader(list(rows), 4, **options)


def test_columns_of_the_other_built_ins():
    logits, truth = torch.randn(10, 2), torch.arange(10) % 2
    metrics = {
        "loss": Mean(lambda *it: cross_entropy(*it, reduction="none")),
        "whole": Mean(cross_entropy),
        "a": Classification(2),
        "b": Apply(lambda x, y: (x[:, 1], y), {"c": Classification(2, threshold=0), "d": AUROC()}),
    }
    loader = DataLoader(list(zip(logits, truth, range(10), strict=True)), 3)
    with pytest.warns(EvalkitWarning, match="no column for whole"):
        cases = evaluate(same, loader, metrics, **IDS).cases
    assert cases.id.tolist() == list(range(10)) and "whole" not in cases
    np.testing.assert_allclose(cases.loss, cross_entropy(logits, truth, reduction="none"))
    assert cases["a/accuracy"].tolist() == (logits.argmax(1) == truth).tolist()
    assert cases["b.c/predicted"].tolist() == (logits[:, 1] > 0).tolist()
    assert cases.score.tolist() == logits[:, 1].tolist()
    with pytest.raises(InputError, match="ids= must give a list"):
        evaluate(same, loader, metrics, truth=IDS["truth"], ids=lambda batch: "name")
    with pytest.raises(InputError, match=r"has no cases.*ids="):
        _ = evaluate(same, loader, metrics, truth=IDS["truth"]).cases


def dice_of(noise, seed, /, **options):
    return evaluate(
        same, masks(60, noise, seed), {"dice": Dice(3)}, **{"truth": IDS["truth"], **options}
    )


def test_versus_by_case_is_the_paired_t_test():
    a, b = dice_of(0.2, 1, **IDS), dice_of(0.25, 2, **IDS)
    row = (versus := a.versus(b)).table.loc["dice"]
    expected = stats.ttest_rel(a.cases.dice.dropna(), b.cases.dice.dropna()).confidence_interval()
    assert (row.low, row.high) == pytest.approx(expected)
    assert row.difference == a.metrics["dice"]["dice"] - b.metrics["dice"]["dice"]
    assert "is better" in versus.verdict and "is worse" in b.versus(a).verdict
    assert len(versus.plot().get_yticklabels()) == 2
    plt.close()


def test_versus_by_block():
    a, equal = dice_of(0.2, 1, intervals=True), dice_of(0.2, 2, intervals=True)
    worse = dice_of(0.3, 2, intervals=True, settings=Settings(batch_size=2))
    assert "is not shown to be better" in a.versus(equal).verdict
    assert "is not shown to be better" in a.versus(a).verdict
    assert a.versus(worse).table.low["dice"] > 0


@pytest.mark.parametrize(("declared", "said"), [(False, "is worse"), (None, "is higher")])
def test_the_verdict_knows_which_way_is_better_or_does_not_say(declared, said):
    errors = {"top_1_err": Mean(lambda x, y: (x != y).double(), higher_is_better=declared)}
    a, b = (evaluate(same, masks(40, it), errors, **IDS) for it in (0.4, 0.2))
    assert said in a.versus(b).verdict


def test_versus_pairs_shuffled_runs_without_ids():
    def run(noise, **options):
        loader, metrics = masks(60, noise, **options), {"it": Classification(3)}
        return evaluate(same, loader, metrics, truth=IDS["truth"], intervals=True)

    expected = run(0.2).versus(run(0.3)).table
    np.testing.assert_allclose(run(0.2, shuffle=True).versus(run(0.3)).table.low, expected.low)
    assert expected.low["it/iou"] > 0


@pytest.mark.parametrize("option", ["ids", "groups", "both"])
def test_versus_pairs_whole_groups_in_any_order(option, tmp_path):
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, 25, 1)) + random.normal(size=(2, 25, 8))
    options = {"groups" if option == "both" else option: lambda batch: batch[1] // 8}
    options |= {"ids": lambda batch: batch[1]} if option == "both" else {}

    def run(values, shuffle):
        loader = DataLoader(list(zip(values.flat, range(200), strict=True)), 16, shuffle)
        evaluate(same, loader, {"it": Mean(lambda x, _: x)}, **options).save(tmp_path / "it.json")
        return Result.load(tmp_path / "it.json")

    row = run(first, False).versus(run(second, True)).table.loc["it"]
    expected = stats.ttest_rel(first.mean(1), second.mean(1)).confidence_interval()
    assert (row.low, row.high) == pytest.approx(expected, abs=0.02)


def test_a_score_of_whole_batches_is_paired_only_with_the_same_batches():
    def run(shift, size):
        values = np.random.default_rng(0).normal(size=200) * (1 + shift) + shift
        loader = DataLoader([(it, 0) for it in values], size)
        return evaluate(same, loader, {"it": Mean(lambda x, _: x.mean())}, intervals=True)

    assert "is higher" in run(1, 10).versus(run(0, 10)).verdict
    assert "with the same batches" in run(1, 10).versus(run(0, 20)).verdict
    assert "too few batches" in run(1, 50).versus(run(0, 50)).verdict


def test_a_difference_that_every_sample_shows_is_shown():
    def scored(shift):
        return evaluate(same, masks(), {"loss": Mean(lambda x, _: x * 0.0 + shift)}, **IDS)

    assert "is lower" in scored(1).versus(scored(2)).verdict


def test_versus_refuses_other_samples_and_says_what_it_lacks():
    def pairs(batch):
        return [int(it) // 2 for it in batch[2]]

    half = dice_of(0.2, 1, subset=0.5)
    others = DataLoader([(x, y.flip(0) // 2) for x, y, _ in masks(60).dataset], 4)
    for a, b, reason in (
        (half, dice_of(0.2, 1, subset=0.5, seed=1), "different samples"),
        (half, evaluate(same, others, {"dice": Dice(3)}, subset=0.5), "their targets differ"),
        (dice_of(0.2, 1, **IDS), dice_of(0.2, 1, subset=59, **IDS), "only one has the id"),
        (half, dice_of(0.2, 1), "intervals=True or with ids="),
        (dice_of(0.2, 1, **IDS), dice_of(0.2, 1, groups=pairs, **IDS), "same groups="),
        (half, half.profile, "needs another result"),
    ):
        with pytest.raises(InputError, match=reason):
            a.versus(b)


def refuse(constant):
    raise AssertionError(constant)


def test_a_saved_result_comes_back_whole(tmp_path):
    odd = {"$float": "nan", "none": None, "by label": {1: (math.nan, -math.inf)}, "$": [True]}
    metrics = {"dice": Dice(3), "odd": PerBatch(lambda *_: 0, lambda _: odd)}
    metrics["tensor"] = PerBatch(lambda *_: 0, lambda _: torch.tensor([0.5, math.inf]))
    names = ["007", "1e3", "nan", "<script>alert(1)</script>", "\x1b[31m", "é$x$"] * 10
    options = {"truth": IDS["truth"], "ids": lambda batch: [names[int(it)] for it in batch[2]]}
    settings = Settings(batch_size=2, sort_by=len)
    result = evaluate(same, masks(60), metrics, subset=0.9, settings=settings, **options)
    result.save(path := tmp_path / "result.json")
    json.loads(path.read_text(), parse_constant=refuse)
    path.write_bytes(path.read_text().encode("utf-16"))
    loaded = Result.load(path)
    assert repr(loaded.metrics) == repr({**result.metrics, "tensor": [0.5, math.inf]})
    assert repr(loaded.intervals) == repr(result.intervals) and repr(loaded) == repr(result)
    assert loaded.cases.equals(result.cases) and set(loaded.cases.id) > set(names[:4])
    assert loaded.versus(result).table.difference["dice"] == 0
    loaded.to_html(page := tmp_path / "page.html")
    html = page.read_text()
    assert "&lt;script&gt;" in html and names[3] not in html and "\x1b" not in html


def test_loaded_results_can_be_compared(tmp_path):
    pair = dice_of(0.2, 1, intervals=True), dice_of(0.3, 2, intervals=True)
    for at, result in enumerate(pair):
        result.save(tmp_path / str(at))
    a, b = (Result.load(tmp_path / it) for it in "01")
    assert a.versus(b).table.equals(pair[0].versus(pair[1]).table)


def test_a_file_that_is_no_result_is_refused(tmp_path):
    result, path = dice_of(0.2, 1, intervals=True, **IDS), tmp_path / "it.json"
    result.save(path)
    text = path.read_text()
    with pytest.raises(InputError, match=r"is a result. Open it with evalkit.Result.load"):
        Profile.load(path)
    for damaged, reason in (
        (text[:500], "cut short"),
        (text.replace('"version":1', '"version":2', 1), "newer result format 2"),
        (text.replace('"ids":["000",', '"ids":['), "columns of its cases"),
        (text.replace('"sizes":[', '"sizes":[3,', 1), "blocks do not match"),
        (text.replace('"settings":{}', '"settings":{"speed":1}'), "damaged"),
    ):
        path.write_text(damaged)
        with pytest.raises(InputError, match=reason):
            Result.load(path)
    result.profile.save(path := tmp_path / "profile.json")
    with pytest.raises(InputError, match="is a profile"):
        Result.load(path)


def test_format_1_opens_whole():
    """It must never be written again: it stands for the files that people have."""
    loaded = Result.load(ROOT / "tests" / "fixtures" / "result-1.json")
    assert not loaded.complete and loaded.samples == 40 and loaded.settings.batch_size == 2
    assert loaded.cases.dice.mean() == pytest.approx(loaded.metrics["dice"]["dice"])
    low, high = loaded.intervals["dice"]["dice"]
    assert low < loaded.metrics["dice"]["dice"] < high and math.isnan(
        loaded.intervals["dice"]["cases"][0]
    )
    assert "not shown to be better" in loaded.versus(loaded).verdict and loaded.profile.wall > 0


def test_format_1_pairs_with_its_like_by_blocks_and_with_a_new_result_by_cases():
    old = Result.load(ROOT / "tests" / "fixtures" / "result-1.json")
    rows = [(it * 0.9, 0, name) for name, it in zip(old.cases.id, old.cases.dice, strict=True)]
    metrics = {"dice": Apply(lambda *it: it, {"dice": Mean(lambda x, _: x)})}
    new = evaluate(same, DataLoader(rows[::-1], 4), metrics, intervals=True, **IDS)
    row = old.versus(new).table.loc["dice"]
    expected = stats.ttest_1samp(old.cases.dice * 0.1, 0).confidence_interval()
    assert (row.low, row.high) == pytest.approx(expected) and row.verdict == "better"
    bare = dataclasses.replace(old, _cases=None)
    with pytest.raises(InputError, match="from an earlier evalkit"):
        bare.versus(new)
    halved = [[it / 2 for it in each] for each in old._blocks.left_out]
    worse = dataclasses.replace(
        bare,
        metrics={"dice": {"dice": old.metrics["dice"]["dice"] / 2}},
        _blocks=msgspec.structs.replace(old._blocks, left_out=halved),
    )
    row = bare.versus(worse).table.loc["dice"]
    assert (2 * row.low, 2 * row.high) == pytest.approx(old.intervals["dice"]["dice"], abs=1e-3)
