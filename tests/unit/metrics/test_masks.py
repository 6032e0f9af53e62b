"""One-hot, multi-hot and overlapping masks, against scikit-learn and MONAI."""

import math

import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate
from pytest import approx
from sklearn import metrics as sk
from torch.nn.functional import one_hot

from evalkit import InputError, evaluate
from evalkit.metrics import (
    AUROC,
    AveragePrecision,
    Classification,
    Dice,
    Retrieval,
    SurfaceDistance,
)

pytestmark = pytest.mark.filterwarnings("ignore")
KINDS = Classification, Dice, SurfaceDistance
TYPES = torch.bool, torch.uint8, torch.int64, torch.float32


def score(build, *batches):
    """With the batches dealt out to two copies, as workers get them."""
    copies = build(), build()
    for at, batch in enumerate(batches):
        copies[at % 2].update(*batch)
    copies[0].merge(copies[1])
    return copies[0].compute()


def split(output, target, size=2):
    return zip(output.split(size), target.split(size), strict=True)


def overall(scores):
    return {key: value for key, value in scores.items() if key != "per_class"}


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def hot(labels, classes=3):
    return one_hot(labels, classes).movedim(-1, 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("dtype", TYPES)
def test_one_hot_data_on_either_side_has_the_score_of_its_labels(path, kind, classes, dtype):
    scores = random(5, classes, 8, 9)
    output, target = scores.argmax(1), (random(5, 8, 9) * classes).long()
    right = overall(score(lambda: kind(classes), (output, target)))
    ours, theirs = hot(output, classes).to(dtype), hot(target, classes).to(dtype)
    for pair in (
        *((it, theirs) for it in (ours, scores, output, output[:, None])),
        *((ours, it) for it in (target, target[:, None])),
    ):
        assert overall(score(lambda: kind(classes), *split(*pair))) == approx(right)


@pytest.mark.parametrize("ignored", [0, -100])
def test_ignore_index_in_masks(ignored):
    output, target = (random(2, 40) * 3).long()
    theirs = hot(target)
    if ignored < 0:
        target[::3], theirs[::3] = ignored, ignored
    pairs = (output, target), (hot(output), theirs)
    right, got = (overall(score(lambda: Classification(3, ignored), it)) for it in pairs)
    assert got == approx(right)


@pytest.mark.parametrize("kind", [Classification, Dice])
@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (4, 5, 6, 3)])
def test_labels_that_look_like_masks_in_some_batches_stay_labels(kind, shape):
    output, target = (random(2, *shape) * 3).long()
    output[::3], target[::3] = output[::3] % 2, target[::3] % 2
    right = overall(score(lambda: kind(3), (output, target[:, None])))
    for size in (1, 4):
        assert overall(score(lambda: kind(3), *split(output, target, size))) == approx(right)


def test_a_sentence_as_long_as_there_are_classes_is_labels():
    short, long = (torch.tensor([[0, 1]]), torch.tensor([[1, 1]])), (torch.ones(1, 4).long(),) * 2
    for batches in ((short, long), (long, long, short)):
        tokens = sum(it[0].numel() for it in batches)
        assert score(lambda: Classification(2), *batches)["accuracy"] == (tokens - 1) / tokens


def test_shrinking_does_not_change_the_reading():
    scores, labels = random(3, 2, 2, 5, 6), (random(3, 2, 5, 6) > 0.5).long()
    for pair in ((scores, labels), (hot(labels, 2).float(), hot(labels.flip(0), 2))):
        shrunk = Dice(2).shrink(*pair)
        assert score(lambda: Dice(2), shrunk) == score(lambda: Dice(2), pair)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_that_cannot_be_read_are_refused(kind):
    labels = (random(2, 5, 6) * 3).long()
    with pytest.raises(InputError, match="classes last"):
        score(lambda: kind(3), (one_hot(labels), one_hot(labels)))
    with pytest.raises(InputError, match=r"holds 0\.5"):
        score(lambda: kind(3), (labels, hot(labels) / 2))
    with pytest.raises(InputError, match="0s and 1s of that shape"):
        score(lambda: kind(3, threshold=0.5), (random(2, 3, 5, 6), labels))


@pytest.mark.parametrize(
    ("kind", "reference"),
    [(AUROC, sk.roc_auc_score), (AveragePrecision, sk.average_precision_score)],
)
def test_a_table_of_scores_has_a_column_for_each_label(path, kind, reference):
    scores, noise = random(2, 41, 3)
    target = scores + noise > torch.tensor([0.5, 1, 1.4])
    assert score(kind, *split(scores, target, 1)) == approx(reference(target, scores))
    for average in ("micro", "weighted"):
        got = score(lambda: kind(average=average), *split(scores, target))  # noqa: B023
        assert got == approx(reference(target, scores, average=average))
    classes, chances = hot(noise.argmax(1)), scores.softmax(1)
    assert score(lambda: kind(3), (chances, classes)) == approx(reference(classes, chances))
    with pytest.raises(InputError, match="from 2 to 3 columns"):
        score(kind, (scores, target), (scores[:, :2], target[:, :2]))
    with pytest.raises(InputError, match="num_labels=3"):
        score(kind, (scores[..., None, None], target[..., None, None]))


@pytest.mark.parametrize("label", [-1, -100, 0.5])
@pytest.mark.parametrize(
    "build", [AUROC, lambda: AUROC(num_labels=2), lambda: AUROC(average="micro"), Retrieval]
)
def test_an_error_names_the_label_that_is_there(path, build, label):
    label = -abs(label) if build is Retrieval else label
    good, bad = torch.tensor([[1, 0], [0, 1]]), torch.tensor([[1, label], [0, 1]])
    with pytest.raises(InputError, match=f"holds (the label )?{label}[.,] "):
        score(build, *((random(2, 2), it) for it in (good, bad, good)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_score_of_minus_infinity_is_not_retrieved(path, dtype):
    scores = torch.tensor([[0.9, -math.inf, 0.3, -math.inf]], dtype=dtype)
    got = score(Retrieval, (scores, torch.tensor([[0, 1, 1, 0]])))
    ndcg = 1 / math.log2(3) / (1 + 1 / math.log2(3))
    names = ("recall@10", "map@10", "precision@10", "ndcg@10")
    assert [got[name] for name in names] == approx([0.5, 0.25, 0.1, ndcg])
    assert score(Retrieval, (scores, torch.tensor([1])))["hit_rate@10"] == 0


def scans(size):
    """Cases whose prediction is 3 voxels off along the first axis, which is 3 mm and 0.5 mm."""
    output, target = torch.zeros(2, 1, size, size, size).long()
    output[:, 1, 1, 1] = target[:, 4, 1, 1] = 1
    affines = (torch.tensor([*it, 1]).diag() for it in ((3.0, 1, 1), (0.5, 2, 2)))
    return [(MetaTensor(hot(output, 2)[0].float(), it), MetaTensor(target, it)) for it in affines]


@pytest.mark.parametrize("size", [6, 48])
@pytest.mark.parametrize("blank", [False, True])
def test_each_meta_tensor_has_its_own_spacing(strategy, size, blank):
    rows = [(o, MetaTensor(t.as_tensor()) if blank else t) for o, t in scans(size)]
    metrics = {"mm": SurfaceDistance(2), "voxels": SurfaceDistance(2, spacing=1)}
    got = evaluate(torch.clone, [list_data_collate(rows)], metrics, strategy=strategy).metrics
    assert (got["mm"]["hausdorff"], got["voxels"]["hausdorff"]) == ((9 + 1.5) / 2, 3)


def test_a_list_keeps_the_spacing_and_a_batch_that_lost_it_is_refused():
    lists = map(decollate_batch, list_data_collate(scans(6)))
    assert score(lambda: SurfaceDistance(2), lists)["hausdorff"] == (9 + 1.5) / 2
    with pytest.raises(InputError, match=r"monai\.data\.DataLoader"):
        score(lambda: SurfaceDistance(2), map(torch.stack, zip(*scans(6), strict=True)))


def test_a_threshold_is_not_ignored_for_two_columns_of_scores():
    with pytest.raises(InputError, match=r"softmax\(1\)\[:, 1\]"):
        Classification(2, threshold=0.9).update(torch.rand(5, 2), torch.ones(5).long())
