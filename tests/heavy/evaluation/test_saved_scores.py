"""A saved score comes back whole, whatever its type and size."""

import dataclasses
import datetime
import gzip
import math
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from unit.evaluation.test_saved_scores import again

from evalkit import InputError, Result
from evalkit.timing import storage

SAVED = ROOT / "tests" / "fixtures" / "result-1.json"
RESULT = Result.load(SAVED)


KEYS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**200), 2**200)
    | st.floats(allow_nan=False)
    | st.text(st.characters(exclude_categories=()))
    | st.sampled_from(["$float", "$$set", "$", Path("a/b"), Path("\udcff"), uuid.UUID(int=7)])
    | st.binary()
    | st.complex_numbers(allow_nan=False)
    | st.decimals(allow_nan=False)
    | st.fractions()
    | st.dates()
    | st.datetimes()
    | st.times()
    | st.timedeltas(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
SCORES = st.recursive(
    KEYS | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(SCORES, min_size=5, max_size=5))
def test_everyday_values_come_back_equal(tmp_path, scores):
    found = again(scores, tmp_path)
    assert found == scores and list(map(type, found)) == list(map(type, scores))


def test_arrays_keep_every_value(tmp_path):
    large = np.random.default_rng(0).random((500, 500))
    times = np.array(["2024-01-01T00:00:00.000000001"], "M8[ns]")
    for array, expected in (
        (large, large.tolist()),
        (torch.eye(2).to_sparse(), [[1, 0], [0, 1]]),
        (torch.tensor([0.5, -math.inf]).bfloat16(), [0.5, -math.inf]),
        (torch.tensor([1j]), [1j]),
        (np.array([(1, 0.5)], [("n", "i4"), ("p", "f4")]), {"n": [1], "p": [0.5]}),
        (np.array([{1}, datetime.date.min]), [{1}, datetime.date.min]),
        (times, list(times)),
        ({np.int64(1): np.str_("a"), np.float32(0.5): np.True_}, {1: "a", 0.5: True}),
    ):
        assert again(array, tmp_path) == expected


def test_whatever_is_saved_loads_also_when_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_MEMORY", 4 << 20)
    path, saved = tmp_path / "result.json", 0
    with pytest.raises(InputError, match="'it' takes the file over the limit"):
        for saved in range(1000, 100_000, 1000):
            dataclasses.replace(RESULT, metrics={"it": [[]] * saved}).save(path)
            (tmp_path / "packed.gz").write_bytes(gzip.compress(path.read_bytes()))
            assert len(Result.load(tmp_path / "packed.gz").metrics["it"]) == saved
    assert saved > 10_000
