"""A saved score comes back whole, or saving refuses. A small file cannot fill the memory."""

import collections
import dataclasses
import enum
import gzip
import json
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT
from scipy import stats

from evalkit import InputError, Profile, Result
from evalkit.timing import storage

SAVED = ROOT / "tests" / "fixtures" / "result-1.json"
RESULT = Result.load(SAVED)


def again(score, folder):
    """Twice, since a loaded result can be saved too."""
    result = dataclasses.replace(RESULT, metrics={"it": score}, intervals=None)
    for _ in range(2):
        result.save(folder / "result.json")
        result = Result.load(folder / "result.json")
    assert repr(result)
    return result.metrics["it"]


def tables():
    days = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris", name="day")
    mixed = pd.DataFrame(
        {
            "f32": np.float32([0.1, np.nan, np.inf]),
            "u64": np.uint64([0, 1, 2**64 - 1]),
            "flag": [True, False, True],
            "text": ["a", None, "x" * 500],
            "words": pd.Series(["a", "b", "c"], dtype=object),
            "maybe": pd.array([1, None, 3], "Int64"),
            "objects": [[1, 2], {"a": (1,)}, Decimal("0.1")],
            "kind": pd.Categorical(["b", None, "a"], ["b", "a", "c"], ordered=True),
            "bin": pd.cut([0.1, 0.5, 0.9], 2),
            "when": pd.to_datetime(["2024-01-01 00:00:00.000000001", None, None]),
            "long": pd.to_timedelta([1, None, 3], unit="s"),
            "month": pd.period_range("2024-01", periods=3, freq="M"),
            (1, 2): [1j, 2, 3],
        }
    )
    wide = pd.DataFrame(np.random.default_rng(0).random((80, 40)))
    pairs = pd.MultiIndex.from_product([["a", "b"], range(40)], names=["split", None])
    return [
        mixed,
        mixed.set_axis(days),
        mixed.iloc[:0],
        mixed[[]],
        mixed.set_index("bin"),
        mixed[["flag", "flag"]].set_axis([7, 7, 7]),
        pd.DataFrame(),
        wide,
        wide.set_axis(pairs),
        wide.set_axis(pairs).T,
        *(mixed[name] for name in mixed),
        wide[3].set_axis(pairs),
    ]


@pytest.mark.parametrize("table", tables())
def test_a_table_comes_back_whole(tmp_path, table):
    same = pd.testing.assert_frame_equal if table.ndim == 2 else pd.testing.assert_series_equal
    same(again({"table": table}, tmp_path)["table"], table, check_exact=True)


def test_a_loaded_table_prints_every_row(tmp_path):
    scores = {"ap": pd.DataFrame({"ap": np.arange(80) + 0.5})}
    dataclasses.replace(RESULT, metrics=scores, intervals=None).save(tmp_path / "it.json")
    assert "40.5" in str(Result.load(tmp_path / "it.json").metrics)


@dataclasses.dataclass
class Report:
    curve: np.ndarray
    hidden: Fraction = dataclasses.field(repr=False)


def test_fields_keep_their_names(tmp_path):
    pair = collections.namedtuple("Pair", "count share")(3, 0.5)
    test = stats.ttest_1samp([1.0, 2.0, 4.0], 0)
    scores = [Report(np.arange(2000), Fraction(1, 3)), pair, test, torch.ones(2, 2).max(0)]
    report, same_pair, same_test, largest = again(scores, tmp_path)
    assert report.curve == list(range(2000)) and report["hidden"] == Fraction(1, 3)
    assert same_pair == pair and same_pair.count == 3 and same_pair._asdict() == pair._asdict()
    assert (same_test.pvalue, same_test.df) == (test.pvalue, 2) and largest.values == [1, 1]


def holds_itself():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("score", "reason"),
    [
        ({"a": [1, object()]}, "'it/a/1' is a object"),
        (len, "'it' is a builtin"),
        (enum.Enum("Grade", "good").good, "'it' is a Grade"),
        (pd.DataFrame({"a": [object()]}), "'it/.* is a object"),
        (holds_itself(), "'it/0' holds itself"),
        ({torch.ones(()): 1, torch.ones(()): 2}, "'it' has keys"),
        (torch.zeros(1).expand(10**10), "'it' has 10,000,000,000 values"),
        ([10**5000], "'it' would not load"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_cannot_come_back_is_refused_before_anything_is_written(tmp_path, score, reason):
    with pytest.raises(InputError, match=f"{reason}.*Have the metric return"):
        again(score, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("item", [b"[],", b"{},", b"1e9,", b'"ab",'])
@pytest.mark.parametrize("kind", [Result, Profile])
def test_a_small_file_that_would_fill_the_memory_is_refused(tmp_path, monkeypatch, kind, item):
    monkeypatch.setattr(storage, "MAX_BYTES", 8 << 20)
    monkeypatch.setattr(storage, "MAX_MEMORY", 32 << 20)
    kind.save(RESULT if kind is Result else RESULT.profile, path := tmp_path / "it.json")
    many = b'"it":[' + item * 1_500_000 + b"0],"
    data = path.read_bytes().replace(b'"wall":', many + b'"wall":', 1)
    (path := tmp_path / "it.json.gz").write_bytes(gzip.compress(data))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit of 32 MiB of memory"):
            kind.load(path)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "score",
    [
        {"$set": [[]]},
        {"$items": [1]},
        {"$fraction": [1, 0]},
        {"$decimal": "x"},
        {"$unknown": 1},
        {"$pandas": {"data": [[1]], "index": [1], "columns": 1, "attrs": {}}},
    ],
)
def test_a_damaged_score_gets_the_cause_and_the_fix(tmp_path, score):
    saved = json.loads(SAVED.read_text())
    saved["run"]["result"]["metrics"]["it"] = score
    (tmp_path / "it.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="Save it again"):
        Result.load(tmp_path / "it.json")
