"""Against scikit-learn and torchmetrics, on inputs that are split in two and merged."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sklearn
from torchmetrics.functional import retrieval as theirs

from evalkit import InputError
from evalkit.metrics import AUROC, AveragePrecision, Retrieval

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = st.integers(0, 2**31)


def in_halves(build, output, target):
    first, second, middle = build(), build(), len(output) // 3
    first.update(output[:middle], target[:middle])
    second.update(output[middle:], target[middle:])
    first.merge(second)
    assert repr(first.compute()) == repr(first.compute())
    return first.compute()


@pytest.mark.parametrize("average", [None, "macro", "weighted", "micro", "none"])
@settings(max_examples=10)
@given(seed=SEEDS, columns=st.integers(2, 5), multilabel=st.booleans())
def test_by_class(path, average, seed, columns, multilabel):
    random = np.random.default_rng(seed)
    scores = random.integers(1, 4, (30, columns)).astype(float)  # with many ties
    scores /= scores.sum(1, keepdims=True)
    labels = random.permutation(30) % columns
    marks = np.eye(columns, dtype=int)[labels]
    if multilabel:
        marks = random.permuted(np.tile(np.arange(30)[:, None] % 3 == 0, columns), axis=0)
    size = {"num_labels" if multilabel else "num_classes": columns}
    for kind, reference in (
        (AUROC, sklearn.roc_auc_score),
        (AveragePrecision, sklearn.average_precision_score),
    ):
        ours = in_halves(
            lambda kind=kind: kind(**size, average=average), scores, marks if multilabel else labels
        )
        expected = reference(
            marks, scores, average={None: "macro", "none": None}.get(average, average)
        )
        assert ours == pytest.approx(expected, abs=1e-12)


def test_a_class_without_positives_leaves_the_average_and_pixels_are_samples(path):
    scores = torch.tensor([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1]]).T[None].bfloat16()
    for average, expected in ((None, 1), ("none", [1, 1, math.nan])):
        (metric := AUROC(3, average=average)).update(scores, torch.tensor([[0, 1]]))
        assert metric.compute() == pytest.approx(expected, nan_ok=True)
    assert math.isnan(AUROC(3).compute())


@pytest.mark.parametrize(
    ("output", "target", "reason"),
    [
        ([[2.0, -3.0]], [0], r"Pass output.softmax\(1\)"),
        ([[0.5, math.nan]], [0], "NaN scores"),
        ([[0.5, 0.5]], [2], "holds the label 2"),
        ([[0.2, 0.3, 0.5]], [0], r"must be \(N, 2, ...\) scores"),
    ],
)
def test_bad_input_for_several_classes(path, output, target, reason):
    with pytest.raises(InputError, match=reason):
        (metric := AUROC(2)).update(torch.tensor(output), torch.tensor(target))
        metric.compute()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=15)
@given(seed=SEEDS, k=st.integers(1, 12))
def test_retrieval(path, dtype, seed, k):
    random = np.random.default_rng(seed)
    scores = torch.tensor(random.permutation(90).reshape(9, 10) + 1.0, dtype=dtype)
    grades = torch.tensor(random.integers(4, size=(9, 10)) * (random.random((9, 10)) < 0.3))
    grades[0], grades[1, 0] = 0, 1
    ours = in_halves(lambda: Retrieval((k,)), scores - 40, grades)
    scores, grades = (it[grades.any(1)] for it in (scores, grades))
    assert (ours["queries"], ours["excluded"]) == (len(scores), 9 - len(scores))
    assert ours[f"ndcg@{k}"] == pytest.approx(sklearn.ndcg_score(grades, scores, k=k))

    def each(name):
        function = getattr(theirs, f"retrieval_{name}")
        return torch.stack([function(*it, top_k=k) for it in zip(scores, grades > 0, strict=True)])

    for name, own in {
        "mrr": "reciprocal_rank",
        **{it: it for it in ("recall", "precision", "hit_rate")},
    }.items():
        assert ours[f"{name}@{k}"] == pytest.approx(each(own).mean().item(), abs=1e-6)
    # torchmetrics divides by the relevant ones that were found, and trec_eval by all of them.
    expected = (each("average_precision") * each("recall")).mean().item()
    assert ours[f"map@{k}"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("column", [0, 3])
def test_a_tie_never_helps(path, dtype, column):
    (metric := Retrieval((1, 4))).update(
        torch.tensor([[0.0, -0.0, 0, 0]]).to(dtype), torch.tensor([column])
    )
    assert (metric.compute()["hit_rate@1"], metric.compute()["mrr@4"]) == (0, 0.25)


@pytest.mark.parametrize(
    ("scores", "target"), [([1, math.nan], [1, 0]), ([1, 2], [1, -1]), ([1, 2], 2)]
)
def test_bad_values_for_retrieval(scores, target):
    (metric := Retrieval()).update(torch.tensor([scores]).float(), torch.tensor([target]))
    with pytest.raises(InputError, match="NaN, negative or no column"):
        metric.compute()


def test_their_updates_never_read_a_devices_values():
    scores = torch.empty(4, 3, device="meta")
    Retrieval().update(scores, scores.long())
    AUROC(3).update(scores, scores[:, 0].long())
    with pytest.raises(InputError, match="queries, candidates"):
        Retrieval().update(scores[0], scores[0])
