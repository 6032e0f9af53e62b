import dataclasses
import itertools
import math

import matplotlib.pyplot as plt
import msgspec
import numpy as np
import pandas
import pytest
import torch
from helpers import Total, numbered

import evalkit
from evalkit import InputError, compare, compare_strategies, timed
from evalkit.trials.agreement import worst_difference
from evalkit.trials.views.scaling import Measurement, Scaling


class Lazy(Total):
    """Its `==` gives another metric, as in torchmetrics."""

    __hash__ = None

    def __eq__(self, other):
        return Lazy()


def test_runs_are_interleaved_start_up_is_apart_and_a_wrong_score_gets_no_speed_up(clock):
    order = []

    def variant(name, seconds, score):
        def run():
            clock.pass_(seconds[order.count(name)])
            order.append(name)
            return {"dice": score}

        return run

    variants = {"a": ([14, 4, 3, 5], 0.5), "b": ([2, 2, 2, 2], 0.5), "$c$": ([1, 1, 1, 1], 0.6)}
    result = compare({name: variant(name, *rest) for name, rest in variants.items()})
    assert order == [*variants, *reversed(variants)] * 2 and result.best == "b"
    table = result.table
    assert table.loc["a", ["seconds", "spread", "startup"]].tolist() == pytest.approx([4, 2, 10])
    assert table.speedup["b"] == pytest.approx(2) and math.isnan(table.speedup["$c$"])
    assert table.agrees.tolist() == [True, True, False]
    assert "dice is 0.5 against 0.6" in table.note["$c$"]
    assert result.verdict.startswith("'b' is 2.0 times as fast as 'a'")
    result.plot().figure.canvas.draw()
    plt.close()


def test_scores_that_change_from_run_to_run_are_reported():
    counter, shared = itertools.count(), {}
    result = compare({"drifts": lambda: shared.update(n=next(counter)) or shared}, repeats=1)
    assert "change from run to run" in result.verdict


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compare_strategies(abs, iter(numbered(2)), {"m": Total()}), "one-shot iterator"),
        (lambda: compare_strategies(abs, [], {"m": Total()}, strategies=["fast"]), "one of serial"),
        (lambda: compare({"a": 0.5}), "without calling them"),
        (lambda: compare({"a": lambda: None}), "Return its scores"),
        (lambda: compare({"a": dict}), "has no score"),
        (lambda: compare({"a": lambda: [{"val_time": 1.0, "epoch": 2}]}), "has no score"),
        (lambda: compare({"a": lambda: {"total": Lazy()}}), "what its compute"),
        (lambda: compare({"a": float}, tolerance={"f1": 0.1}), "has no name"),
        (lambda: compare({"a": int}, repeats=0), "repeats must be"),
        (lambda: evalkit.scaling(int, train=[1]), "at least two values"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("first", "second", "agrees"),
    [
        (0.1, 0.1 + 1e-12, True),
        (0.1, 0.1 + 1e-7, False),
        (0.5, 0.5 + 1e-7, False),
        (torch.tensor(0.1), torch.tensor(0.1 + 1e-8), True),
        (torch.tensor(0.1).item(), 0.1, True),
        (10**12, 10**12 + 1, False),
        ({"a": [math.nan, math.inf]}, {"a": [math.nan, math.inf]}, True),
        (math.inf, 5.0, False),
        (math.nan, 5.0, False),
        ({"a": 1}, {"b": 1}, False),
        ([1, 2], [1, 2, 3], False),
        (np.ones(3), np.ones(2), False),
        ("same", "same", True),
        (torch.tensor(0.9), torch.tensor(0.9).half(), True),
        (torch.tensor(0.9), torch.tensor(0.895).half(), False),
        (np.float32(0.9), np.float16(0.895), False),
        (torch.tensor(0.9), torch.tensor(0.9).bfloat16(), True),
        (torch.tensor(0.9).bfloat16(), torch.tensor(0.885).bfloat16(), False),
        (Lazy(), Lazy(), False),
    ],
)
def test_agreement_is_to_the_rounding_of_the_type(first, second, agrees):
    assert worst_difference(first, second, {}).allowed is agrees


@pytest.mark.parametrize(
    ("other", "tolerance", "agrees"),
    [(0.504, None, False), (0.504, 0.01, True), (0.506, 0.01, False), (0.5 + 1e-12, 0, True)],
)
def test_tolerance_is_relative_and_leaves_counts_exact(other, tolerance, agrees):
    variants = {
        "first": lambda: {"f1": 0.5, "count": 1000},
        "score": lambda: {"f1": other, "count": 1000},
        "count": lambda: {"f1": 0.5, "count": 1001},
    }
    table = compare(variants, tolerance=tolerance, repeats=1).table
    assert table.agrees.tolist() == [True, agrees, False]


@pytest.mark.parametrize("tolerance", [-1, "1%", math.nan])
def test_a_tolerance_that_is_no_share_is_refused(tolerance):
    with pytest.raises(InputError, match="tolerance must be"):
        compare({"a": int}, tolerance=tolerance)


@pytest.mark.parametrize("exact", [False, True])
def test_a_metric_says_itself_how_closely_strategies_must_agree(exact):
    class Drifts(Total):
        _exact = exact

        def compute(self):
            return 0.1 + 1e-8 * next(runs)

    runs = itertools.count()
    result = compare_strategies(abs, numbered(1), lambda: {"m": Drifts()}, strategies="serial")
    assert result.table.agrees.tolist() == [not exact]


def test_a_number_against_a_dict_shows_the_keys_to_pick_from():
    detail = worst_difference(25.9, {"hausdorff": 34.7, "hd95": 25.9}, {}).detail
    assert detail == "25.9 against a dict with the keys hausdorff, hd95"


def test_scaling_varies_one_size_at_a_time(clock):
    def run(train, dev):
        tried.append((train, dev))
        timed.scorer_init(clock.pass_)(train / 100)

    tried = []
    result = evalkit.scaling(run, train=[30, 1], dev=[1, 2])
    assert tried == [(1, 1), (1, 1), (30, 1), (1, 2)] and len(result.measurements) == 3
    assert "train" in result.table.grows_with["scorer-init"]


def test_scaling_fits_and_says_it_in_words():
    sizes = [(100, 10), (200, 10), (400, 10), (100, 20), (100, 40)]
    result = Scaling(
        tuple(
            Measurement(
                {"train": t, "dev": d},
                {"scorer-init": 1 + 0.05 * t, "predict": 0.1 * d, "compute": 2},
            )
            for t, d in sizes
        )
    )
    assert result.table.loc["scorer-init"].tolist()[:3] == pytest.approx([1, 0.05, 0], abs=1e-9)
    assert result.verdict == (
        "scorer-init grows with train and not with dev, so a smaller dev set will not help. "
        "predict grows with dev and not with train. compute takes 2.00 s at any size."
    )
    assert len(result.plot()) == 2
    plt.close()


def test_one_slow_run_does_not_set_the_forecast():
    def run():
        result = evalkit.evaluate(abs, [(1, 1)], {"m": evalkit.metrics.Mean(max, weight=min)})
        record = msgspec.structs.replace(result.profile._record, wall=walls.pop(0))
        return dataclasses.replace(result, profile=evalkit.Profile(record))

    walls = [900.0, 200.0, 100.0, 800.0]
    assert evalkit.compare({"serial": run}).table.forecast["serial"] == 200


def test_a_tolerance_can_be_given_for_each_score():
    variants = {
        "first": lambda: {"loss": 1.0, "c": {"f1": 0.5, "recall": 0.5}},
        "loss": lambda: {"loss": 1.05, "c": {"f1": 0.504, "recall": 0.5}},
        "recall": lambda: {"loss": 1.0, "c": {"f1": 0.5, "recall": 0.504}},
    }
    table = compare(variants, tolerance={"loss": 0.1, "c/f1": 0.01}, repeats=1).table
    assert table.agrees.tolist() == [True, True, False]
    with pytest.raises(InputError, match=r"'f1', and there is no such score.*c/f1"):
        compare(variants, tolerance={"f1": 0.01})


def test_a_count_may_move_by_a_tolerance_that_names_it():
    variants = {str(n): lambda n=n: {"right": n} for n in (9000, 9001, 9100)}
    table = compare(variants, tolerance={"right": 0.01}).table
    assert table.agrees.tolist() == [True, True, False]
    assert table.note["9001"].startswith("within the tolerance: right")


def test_a_loss_that_is_summed_by_hand_agrees_across_batch_sizes():
    losses = torch.rand(1000, generator=torch.Generator().manual_seed(0))
    means = {n: sum(it.sum().item() for it in losses.split(n)) / 1000 for n in (8, 128)}
    assert means[8] != means[128]
    assert compare({str(n): lambda it=it: it for n, it in means.items()}).table.agrees.all()


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(
    ("first", "second", "agrees"),
    [(1e-6, 9e-6, False), (1e-9, 2e-9, False), (1e-6, 1.005e-6, True), (0.0, 1e-15, True)],
)
def test_a_tolerance_is_a_share_of_the_score_however_small(kind, first, second, agrees):
    result = compare({"a": lambda: kind(first), "b": lambda: kind(second)}, tolerance=0.01)
    assert result.table.agrees["b"] == agrees


@pytest.mark.parametrize(
    ("score", "said"), [(0.5, "with the same scores"), (0.504, "with scores within the tolerance")]
)
def test_the_verdict_says_whether_the_scores_moved(clock, score, said):
    variants = {"a": lambda: clock.pass_(2) or 0.5, "b": lambda: clock.pass_(1) or score}
    assert said in compare(variants, tolerance=0.01).verdict


def test_a_score_that_looks_like_a_timing_is_compared_if_the_tolerance_names_it():
    variants = {
        str(it): lambda it=it: {"val": {"pitch": 1.0, "duration": it}, "runtime": it}
        for it in (0.5, 0.501, 0.6)
    }
    result = compare(variants, tolerance={"val/duration": 0.01})
    assert result.table.agrees.tolist() == [True, True, False]
    assert "were not compared: runtime." in " ".join(str(result).split())


@pytest.mark.parametrize(
    "kind",
    [dataclasses.make_dataclass("Run", ["score", "seconds"]), lambda **it: pandas.Series(it)],
)
def test_a_timing_is_left_out_of_any_record(kind):
    runs = {"a": (0.5, 1.0), "b": (0.5, 2.0), "c": (0.6, 1.0)}
    variants = {n: lambda it=it: kind(score=it[0], seconds=it[1]) for n, it in runs.items()}
    assert compare(variants).table.agrees.tolist() == [True, True, False]
