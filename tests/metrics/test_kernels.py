"""The paths agree on inputs that are large enough for every kernel, and numba's cache works."""

import math
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, python
from scipy import ndimage
from sklearn import metrics as sklearn

from evalkit import InputError
from evalkit.metrics import AUROC, Classification, Dice, SurfaceDistance
from evalkit.metrics.kernels import argmax, surface_numpy


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["planes", "rows", "channels last", "strided"])
def test_the_argmax_is_torchs_with_ties_signed_zeros_and_infinities(path, dtype, layout):
    values = torch.tensor([-math.inf, -2, -1, -0.0, 0.0, 1e-3, 1, math.inf])
    random = torch.Generator().manual_seed(0)
    picks = torch.randint(8, (3, 5, 60, 90), generator=random)
    scores = values[picks.minimum(picks.flip(0))].to(dtype)
    scores = {
        "planes": scores,
        "rows": scores.movedim(1, -1).reshape(-1, 5),
        "channels last": scores.contiguous(memory_format=torch.channels_last),
        "strided": scores[..., ::2],
    }[layout]
    (metric := Classification(5)).update(scores, scores.double().argmax(1))
    assert metric.compute()["accuracy"] == 1
    scores[-1, 2] = -math.nan
    with pytest.raises(InputError, match="NaN scores"):
        metric.update(scores, scores.double().argmax(1))
        metric.compute()


@pytest.mark.parametrize(
    ("dtype", "ignore"), [(torch.uint8, 255), (torch.int64, -100), (torch.int16, 0)]
)
def test_counts(path, dtype, ignore):
    random = torch.Generator().manual_seed(0)
    pair = torch.randint(8, (2, 70_001), generator=random)
    guess, truth = pair.masked_fill(pair == 7, ignore).to(dtype)
    (metric := Classification(7, ignore)).update(guess, truth)
    kept, labels = truth != ignore, [it for it in range(7) if it != ignore]
    expected = sklearn.jaccard_score(truth[kept], guess[kept], labels=labels, average="macro")
    assert metric.compute()["iou"] == pytest.approx(expected, abs=1e-12)
    truth[-1] = 7
    with pytest.raises(InputError, match="target holds the label 7"):
        metric.update(guess, truth)
        metric.compute()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("metric", [Classification(5, 255), Classification(5, 0), Dice(5)])
def test_scores_are_counted_in_one_pass_as_their_labels_would_be(
    monkeypatch, dtype, layout, metric
):
    random = torch.Generator().manual_seed(0)
    scores = torch.randn(3, 5, 121, 131, generator=random).to(dtype, memory_format=layout)
    truth = torch.randint(5, (3, 1, 121, 131), generator=random, dtype=torch.uint8)
    if (ignore := getattr(metric, "ignore_index", None)) is not None:
        truth[1, 0, 7], scores[1, 3, 7] = ignore, math.nan
    metric.reset()
    metric.update(scores.float().argmax(1), truth)
    expected = metric.compute()
    metric.reset()
    with monkeypatch.context() as patch:
        patch.delattr(argmax, "of_tensor")
        metric.update(scores, truth)
    np.testing.assert_equal(metric.compute(), expected)
    truth[-1, 0, -1, -1] = 5
    with pytest.raises(InputError, match="target holds the label 5"):
        metric.update(scores, truth)


def test_auroc_with_many_ties(path):
    random = np.random.default_rng(0)
    scores = random.normal(size=70_000).round(2).astype("f4")
    truth = random.normal(size=70_000) < scores
    (metric := AUROC()).update(scores, truth)
    assert metric.compute() == pytest.approx(sklearn.roc_auc_score(truth, scores), abs=1e-12)


@pytest.mark.parametrize("share", [0, 0.02, 1])
@pytest.mark.parametrize("length", [2**16, 2**16 + 1, 2**16 + 7])
def test_a_surfaces_voxels_are_found_up_to_the_last(path, length, share):
    mask = np.random.default_rng(0).random(length) < share
    for mask[-1] in (False, True):
        np.testing.assert_equal(surface_numpy._where_set(mask), np.flatnonzero(mask))


def test_a_prediction_of_noise(path):
    spacing, truth = (1.0, 0.7, 2.0), np.zeros((1, 44, 44, 44), int)
    truth[:, 2:9, 3:8, 1:7] = 1
    noise = np.random.default_rng(0).integers(2, size=truth.shape)
    ours, theirs = (it[0] > ndimage.binary_erosion(it[0]) for it in (noise, truth))
    far = ndimage.distance_transform_edt(~theirs, spacing)[ours]
    (metric := SurfaceDistance(2, spacing)).update(noise, truth)
    assert metric.compute()["hd95"] == pytest.approx(np.quantile(far, 0.95))


JOB = """
import torch, evalkit
labels = torch.arange(2**17).view(2, -1) % 3
batches, metrics = [(labels, labels)] * 8, {"it": evalkit.metrics.Classification(3)}
print(evalkit.evaluate(abs, batches, metrics, strategy="process", workers=3).metrics["it"]["iou"])
"""


@pytest.mark.slow
def test_workers_compile_once_and_a_later_run_not_at_all(tmp_path):
    runs = [python("-c", JOB, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in "12"]
    saved = [[it for it in run.stdout.splitlines() if "data saved" in it] for run in runs]
    assert sum("count_labels" in it for it in saved[0]) == 1 and not saved[1]
    assert all(run.stdout.endswith("1.0\n") for run in runs)


@pytest.mark.slow
def test_it_works_where_no_cache_can_be_written_and_without_numba(tmp_path):
    """A file in the way of each folder stops root too."""
    shutil.copytree(ROOT / "evalkit", tmp_path / "evalkit", ignore=lambda *_: ["__pycache__"])
    (blocked := tmp_path / "evalkit" / "metrics" / "kernels" / "__pycache__").touch()
    serial = JOB.replace(', strategy="process", workers=3', "")
    check = "import sys; print('evalkit.metrics.kernels.compiled' in sys.modules)"
    for start, compiled in (("", True), ("import sys; sys.modules['numba'] = None", False)):
        ran = python("-c", start + serial + check, cwd=tmp_path, XDG_CACHE_HOME=os.fspath(blocked))
        assert ran.stdout.split() == ["1.0", str(compiled)], ran.stderr


DAMAGED = """
import pathlib, random, resource, sys
import numpy as np
from evalkit.metrics.kernels import compiled, jit

def run():
    kernel = jit.kernel(compiled.pairs_below.__wrapped__)
    print(*(kernel(np.array([1, 3], it), np.array([2, 300], it)) for it in ("i4", "i8")))

def flipped(data):
    return data[: len(data) // 8] + bytes(64) + data[len(data) // 8 + 64 :]

run()
folder = pathlib.Path(sys.argv[1])
for pattern in ("*.nbi", "*.nbc"):
    for damage in (lambda it: b"", lambda it: it[:-40], lambda it: random.randbytes(99), flipped):
        for file in folder.rglob(pattern):
            file.write_bytes(damage(file.read_bytes()))
        run()
first, second = folder.rglob("*.nbc")  # each gets the code of the other's signature
ours, theirs = first.read_bytes(), second.read_bytes()
first.write_bytes(theirs), second.write_bytes(ours)
run()
first.unlink(), second.unlink(), second.mkdir()
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # as on a full disk
run()
"""


@pytest.mark.slow
def test_a_damaged_or_full_cache_changes_nothing(tmp_path):
    ran = python("-c", DAMAGED, str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path))
    assert ran.stdout.splitlines() == ["3 3"] * 11, ran.stderr
