"""Times are on a fake clock."""

import dataclasses
import math
import re

import pytest
import torch
import work
from contests import METRICS, contest
from torch.utils.data import DataLoader

import evalkit
from evalkit import InputError
from evalkit.cli.gate.runs import runs_in
from evalkit.cli.gate.verdict import Gate
from evalkit.metrics import Mean


@pytest.fixture
def gate(tmp_path_factory):
    def judge(before, after, threshold=None):
        sides = []
        for runs in (before, after):
            sides.append(folder := tmp_path_factory.mktemp("side"))
            for at, run in enumerate(runs if isinstance(runs, list) else [runs]):
                run.save(folder / f"{at}.json")
        return Gate(*(runs_in(str(it)) for it in sides), threshold)

    return judge


class Model(torch.nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, inputs):
        work.takes(self.seconds)
        return inputs


def upload(seconds):
    work.takes(seconds)


def word_score(seconds):
    work.takes(seconds)


@torch.no_grad()
def one_pass(model, samples, ending):
    for batch in DataLoader(torch.zeros(samples, 1), 4):
        model(batch)
    work.takes(ending)


def program(each=0.1, samples=40, passes=1, ending=0.05, others=0.05, scoring=0.05):
    with evalkit.profiling() as profile:
        upload(others)
        for _ in range(passes):
            one_pass(Model(each).eval(), samples, ending)
            word_score(scoring)
            upload(others)
    return profile


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ({}, {"each": 0.115}, True),
        ({}, {"each": 0.13}, False),
        ({"others": 5}, {"others": 5, "each": 0.13}, False),
        ({}, {"others": 5}, True),
        ({}, {"ending": 0.5}, False),
        ({}, {"scoring": 0.5}, False),
        ({}, {"passes": 3}, False),
        ({}, {"samples": 120}, True),
        ({"samples": 120}, {"passes": 3}, True),
        ({"samples": 120}, {"each": 0.14}, False),
    ],
    ids=str,
)
def test_it_judges_validations_own_time(sampled_clock, gate, before, after, passes):
    runs = program(**before), program(**after)
    assert gate(*runs, 20).passes == passes and gate(*runs).passes


def test_several_runs_allow_for_their_noise(sampled_clock, gate):
    def runs(*seconds):
        return [program(it / 10) for it in seconds]

    assert gate(runs(1, 1.6, 1.05), runs(1.4, 1, 1.5), 20).passes
    assert not gate(runs(1, 1.04, 1.02), runs(1.35, 1.3, 1.4), 20).passes
    assert gate(runs(1, 1.04, 1.02), runs(1, 3, 1.05), 20).passes


def test_a_run_that_failed_was_killed_or_did_not_validate_fails(sampled_clock, gate):
    with pytest.raises(KeyError), evalkit.profiling() as crashed:
        one_pass(Model(0.1).eval(), 40, 0.05)
        killed = crashed.snapshot()
        raise KeyError
    with evalkit.profiling() as idle:
        upload(1)
    good = program()
    for bad, why in ((crashed, "KeyError"), (killed, "had not ended"), (idle, "no validation")):
        for found in (gate(good, [good, bad]), gate(bad, good)):
            assert not found.passes and why in found.verdict


MODELS, PLAIN = contest(noise=(0.0, 0.002, 0.3))
LOADER = DataLoader([(*it, at) for at, it in enumerate(PLAIN.dataset)], 100)
CASES = {"ids": lambda batch: batch[2]}


def result(noise, metrics=METRICS, **options):
    return evalkit.evaluate(MODELS[noise], LOADER, metrics, truth=lambda it: it[1], **options)


@pytest.mark.parametrize(
    "options", [{}, CASES, {"intervals": True}], ids=["plain", "ids", "intervals"]
)
def test_a_worse_score_fails_and_a_better_or_equal_one_passes(gate, options):
    good, bad = result(0.0, **options), result(0.3, **options)
    assert (
        gate(good, good).passes
        and gate(bad, good).passes
        and gate(bad.profile, good.profile).passes
    )
    for found in (gate(good, bad), gate(good.profile, bad.profile), gate(good.profile, bad)):
        assert not found.passes and "c/accuracy is worse" in found.verdict


def test_with_cases_a_change_that_chance_explains_passes(gate):
    better, worse = sorted((0.0, 0.002), key=lambda it: -result(it).scores["c/accuracy"])
    assert not gate(result(better), result(worse)).passes
    found = gate(result(better, **CASES), result(worse, **CASES))
    assert found.passes and str(found).count("the paired test") == 5


def test_scores_that_vary_from_run_to_run_get_that_much_room(gate):
    def runs(*scores):
        return [dataclasses.replace(base, metrics={"c": {"accuracy": it}}) for it in scores]

    base = result(0.0)
    assert gate(runs(0.9, 0.93, 0.91), runs(0.89, 0.92, 0.9)).passes
    assert not gate(runs(0.9, 0.93, 0.91), runs(0.8, 0.82, 0.81)).passes
    assert not gate(runs(0.9, 0.9, 0.9), runs(0.9, 0.1, 0.1)).passes
    assert "not finite" in gate(runs(0.9), runs(math.nan)).verdict


def test_scores_that_cannot_be_judged_fail_and_say_why(gate):
    own = {"mine": Mean(lambda output, target: (output.argmax(1) == target).double())}
    assert gate(result(0.0, own), result(0.0, own)).passes
    assert "Set its higher_is_better" in gate(result(0.0, own), result(0.3, own)).verdict
    assert "c/accuracy is missing" in gate(result(0.0), result(0.0, own)).verdict
    for whole in (result(0.0), result(0.0, **CASES)):
        assert "different samples" in gate(whole, result(0.0, subset=0.5, **CASES)).verdict


def test_in_markdown_a_name_is_no_link_mention_or_column(gate):
    name = "@team|[x](http://h)<b>`#1"
    text = gate(*(result(it, {name: METRICS["c"]}) for it in (0.0, 0.3))).markdown()
    assert text.startswith("<!-- evalkit gate -->\n**Failed. ") and "| --- | ---: |" in text
    outside_code = re.sub(r"`` .*? ``|`[^`]*`", "", text.partition("\n")[2])
    assert not set("@[<#") & set(outside_code) and "@team\\|[x]" in text


def test_a_side_is_a_file_a_folder_or_a_pattern(tmp_path):
    for name in ("a[1].json", "a2.json", "b.json"):
        result(0.0).save(tmp_path / name)
    assert [len(runs_in(str(tmp_path / it))) for it in ("a[1].json", "a*.json", "")] == [1, 2, 3]
    with pytest.raises(InputError, match="no saved run"):
        runs_in(str(tmp_path / "c*.json"))


def test_no_score_is_left_out_in_silence(gate):
    def profile(value):
        return result(
            0.0, {"mine": Mean(lambda output, _: torch.full([len(output)], value))}
        ).profile

    assert not gate(profile(1.0), profile(0.0)).passes
    curve = result(0.0, {"curve": evalkit.metrics.PerBatch(lambda *_: 0.5)})
    assert re.search("curve +not judged", str(gate(curve, curve)))


def test_other_work_inside_a_function_that_trains_and_evaluates_is_not_judged(sampled_clock, gate):
    def macro_f1(seconds):
        work.takes(seconds)

    def train_and_evaluate(saving, scoring):
        one_pass(Model(0.1).eval(), 40, 0.05)
        macro_f1(scoring)
        upload(saving)

    def run(*seconds):
        with evalkit.profiling() as profile:
            train_and_evaluate(*seconds)
        return profile

    assert gate(run(0.1, 0.1), run(3, 0.1), 20).passes
    assert not gate(run(0.1, 0.1), run(0.1, 3), 20).passes
