"""Small cases whose right answer is known."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from pytest import approx
from torch import tensor

from evalkit import InputError
from evalkit.metrics import (
    AUROC,
    Apply,
    AveragePrecision,
    Classification,
    Dice,
    Mean,
    SurfaceDistance,
    sums,
)

pytestmark = pytest.mark.usefixtures("path")


def score(metric, output, target, batch_size=None):
    size = batch_size or len(target)
    for start in range(0, len(target), size):
        metric.update(output[start : start + size], target[start : start + size])
    return metric.compute()


def pixels(*places, shape=(8, 8)):
    masks = torch.zeros(len(places), *shape, dtype=torch.long)
    for case, place in enumerate(places):
        if place:
            masks[case][place] = 1
    return masks


def test_without_float64_the_rounding_error_is_kept(monkeypatch):
    monkeypatch.setattr(sums, "widest_float", lambda device: torch.float32)
    values = torch.cat([tensor([2.0**25]), torch.ones(999)])
    assert score(Mean(lambda output, _: output), values, values, 1) == (2**25 + 999) / 1000


def test_a_mean_is_weighted_by_samples_or_by_what_is_asked():
    values = tensor([0.0, 0, 0, 0, 10])
    assert score(Mean(lambda output, _: output.mean()), values, values, 4) == 2.0
    logits, labels = torch.randn(6, 3), tensor([-100, -100, 0, 1, -100, 2])
    loss = Mean(torch.nn.functional.cross_entropy, weight=lambda _, target: (target >= 0).sum())
    assert score(loss, logits, labels, 2) == approx(
        torch.nn.functional.cross_entropy(logits, labels).item()
    )


@pytest.mark.parametrize("batch_size", [1, 4])
def test_scores_are_not_squashed_batch_by_batch(batch_size):
    assert score(AUROC(), tensor([-2, 0.9, 1.5, 3]), tensor([0, 0, 1, 1]), batch_size) == 1.0


def test_ties_are_grouped_in_any_order():
    scores, labels = tensor([0.2, 0.7, 0.7, 0.7, 0.9]), tensor([0, 0, 1, 1, 1])
    for order in map(list, itertools.permutations(range(5))):
        for metric in (AUROC(), AveragePrecision()):
            assert score(metric, scores[order], labels[order], 2) == approx(5 / 6)


def test_both_zeros_tie_and_infinities_keep_their_places():
    scores = tensor([-math.inf, -1e-45, -0.0, 0.0, -2.0, math.inf])
    assert score(AUROC(), scores, tensor([0, 1, 1, 0, 0, 1])) == 7.5 / 9


@pytest.mark.parametrize("classes", [3, 6, 10_000])
def test_classes_that_never_occur_stay_out_of_the_average(classes):
    result = score(Classification(classes), tensor([0, 1, 1, 1, 1]), tensor([0, 0, 1, 1, 2]))
    assert result["f1"] == approx(4 / 9)


@pytest.mark.parametrize("ignore", [0, -100, 255])
def test_an_ignored_label_leaves_the_average_and_predicting_it_is_a_miss(ignore):
    output, target = tensor([1, 2, ignore, 1, 2, 2]), tensor([ignore, ignore, 1, 1, 2, 2])
    result = score(Classification(3, ignore_index=ignore), output, target, 2)
    assert (result["accuracy"], result["recall"], result["precision"]) == (0.75, 0.75, 1.0)


def test_top_1_is_the_accuracy_even_with_ties():
    scores, target = tensor([[1.0, 1, 0], [1, 1, 0], [0, 1, 2], [0, 0, 9]]), tensor([0, 1, 0, -1])
    result = score(Classification(3, ignore_index=-1, top_k=(1, 2, 3)), scores, target)
    assert [result[key] for key in ("accuracy", "top_1", "top_2", "top_3")] == approx(
        [1 / 3, 1 / 3, 2 / 3, 1]
    )


def test_cases_without_the_class_are_excluded_from_dice():
    result = score(Dice(2), pixels(*[None] * 10), pixels((1, 1), *[None] * 9), 3)
    assert (result["dice"], result["cases"], result["excluded"]) == (0.0, 1, 9)


def test_a_miss_cannot_improve_a_distance():
    result = score(SurfaceDistance(2), pixels((1, 1), None), pixels((4, 5), (4, 5)), 1)
    assert [result[key] for key in ("hausdorff", "hd95", "assd", "missed")] == [math.inf] * 3 + [1]


@pytest.mark.parametrize("channel", [False, True])
def test_spacing_scales_each_axis(channel):
    output, target = (
        mask[:, None] if channel else mask for mask in (pixels((1, 1)), pixels((4, 5)))
    )
    assert score(SurfaceDistance(2), output, target)["hausdorff"] == approx(5)
    assert score(SurfaceDistance(2, spacing=(2, 0.5)), output, target)["hd95"] == approx(
        6.3246, abs=1e-4
    )


@pytest.mark.parametrize("kind", [Classification, Dice, SurfaceDistance])
@pytest.mark.parametrize("target", [pixels((1, 1)), pixels((1, 1))[:, None].float()])
def test_one_channel_needs_a_threshold(kind, target):
    logits = pixels((1, 1))[:, None] - 0.5
    with pytest.raises(InputError, match=r"threshold=0\.0 for logits"):
        score(kind(2), logits, target)
    assert next(iter(score(kind(2, threshold=0.0), logits, target).values())) == (
        kind is not SurfaceDistance
    )


@pytest.mark.parametrize("kind", [Classification, Dice, SurfaceDistance])
@pytest.mark.parametrize("size", [4, 96])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, t: (o, t.index_fill(1, tensor(0), 3)), "target holds the label 3"),
        (lambda o, t: (o, t.index_fill(1, tensor(0), -(2**63))), f"label {-(2**63)}"),
        (lambda o, t: (t.index_fill(1, tensor(0), -1), t), "output holds the label -1"),
        (lambda o, t: (t.index_fill(1, tensor(0), 256), t), "output holds the label 256"),
        (lambda o, t: (o.index_fill(1, tensor(1), math.nan), t), "NaN scores"),
        (lambda o, t: (o, t + 0.5), "fraction"),
        (lambda o, t: (o, t[:, :3]), "shapes differ"),
        (lambda o, t: (o.movedim(1, -1), t), "movedim"),
        (lambda o, t: ({"logits": o}, t), "not a dict"),
    ],
)
def test_bad_input_is_named(kind, size, spoil, message):
    metric = kind(3)
    with pytest.raises(InputError, match=message):
        metric.update(*spoil(torch.randn(2, 3, size, size), torch.randint(3, (2, size, size))))
        metric.compute()


@pytest.mark.parametrize(
    ("output", "target", "message"),
    [
        ([0.1, math.nan], [0, 1], "NaN scores"),
        ([0.1, 0.2], [0, 2], "only 0 and 1"),
        ([0.1, 0.2], [0, 1, 1], "shapes differ"),
        ([[0.1, 0.2]] * 3, [0, 1, 1], "softmax"),
    ],
)
def test_bad_ranking_input_is_named(output, target, message):
    with pytest.raises(InputError, match=message):
        score(AUROC(), tensor(output), tensor(target))


def test_state_is_linear_in_classes_under_deterministic_algorithms():
    labels = torch.arange(10_000)
    torch.use_deterministic_algorithms(True)
    try:
        assert score(metric := Classification(10_000), labels, labels, 1000)["f1"] == 1.0
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(pickle.dumps(metric)) < 30 * 10_000


@pytest.mark.parametrize("output", [[[0.9], [0.1]], [0.9, 0.1], [[1], [0]], [1, 0]])
def test_top_k_needs_a_score_for_every_class(output):
    with pytest.raises(InputError, match="a score for every class"):
        score(Classification(2, top_k=(1,), threshold=0.5), tensor(output), tensor([0, 1]))


@pytest.mark.parametrize("metric", [Classification(2, 255), Dice(2), SurfaceDistance(2), AUROC()])
@pytest.mark.parametrize(
    "form",
    [
        lambda mask: (mask.numpy().astype("u1") * 255).view(bool),  # as Pillow opens a 1-bit image
        lambda mask: np.rec.fromarrays([mask.numpy().astype("u1"), mask.numpy()])["f1"],
        lambda mask: mask.to_sparse(),
        lambda mask: mask.to(torch.float8_e4m3fn),
    ],
)
def test_the_form_of_a_target_does_not_change_the_score(metric, form):
    output, target, results = pixels((1, 1), (2, 2)), pixels((1, 1), (4, 5)), []
    for given in (target, form(target)):
        metric.reset()
        metric.update(output, given)
        results.append(metric.compute())
    assert results[0] == results[1]


def test_narrow_types_do_not_wrap_or_round():
    masks = pixels((1, 1)).to(torch.uint8)
    assert score(SurfaceDistance(300), masks, masks)["excluded"] == 298  # 257 is not 1
    ranking = AUROC()
    ranking.update(tensor([2049, 2048]), tensor([1, 0]))
    assert score(ranking, tensor([0.0]).half(), tensor([0])) == 1.0


def test_numbers_that_are_no_scores_are_refused():
    with pytest.raises(InputError, match="threshold=nan"):
        Dice(2, threshold=math.nan)
    with pytest.raises(InputError, match="target holds complex"):
        score(Dice(2), pixels(None), pixels(None) * 1j)


def test_a_batchs_mean_may_have_any_shape_and_its_weight_is_one_number():
    values = tensor([1.0, 1, 1, 5])
    assert score(Mean(lambda output, _: output.mean(0, keepdim=True)), values, values, 3) == 2.0
    with pytest.raises(InputError, match=r"one number for the batch, not the shape \(3,\)"):
        score(Mean(lambda output, _: output, lambda _, target: target), values, values, 3)


def test_a_weight_on_the_cpu_is_not_copied_to_the_device():
    metric = Mean(lambda output, _: output.mean(), lambda _, target: target.sum())
    metric.update(torch.ones(2, device="meta"), torch.ones(2))
    assert [device.type for device in metric._weights._on_device] == ["meta"]


@pytest.mark.parametrize(
    "metric",
    [
        *(Classification(2, top_k=(1,)), Dice(2), SurfaceDistance(2), Mean(lambda o, _: o)),
        *(Apply(lambda o, t: (o[:, 1], t), kind()) for kind in (AUROC, AveragePrecision)),
    ],
)
def test_torchs_default_device_is_not_where_inputs_are_scored(metric):
    output, target = torch.randn(2, 2, 64, 64), torch.randint(2, (2, 64, 64))
    expected = score(copy.deepcopy(metric), output, target)
    with torch.device("meta"):
        assert score(copy.deepcopy(metric), output, target) == expected


def test_nothing_scored_is_nan():
    for metric in (Classification(3), Dice(3), SurfaceDistance(3)):
        assert math.isnan(next(iter(metric.compute().values())))
    assert all(math.isnan(metric.compute()) for metric in (AUROC(), AveragePrecision(), Mean(max)))
    assert math.isnan(score(AUROC(), tensor([0.1, 0.2]), tensor([1, 1])))


def test_apply_feeds_several_metrics_and_merges_only_if_they_all_can():
    from helpers import Ordered

    both = Apply(
        lambda output, target: (output > 0, target), {"a": Classification(2), "b": AUROC()}
    )
    assert score(both, tensor([-1.0, 1.0]), tensor([0, 1]))["b"] == 1.0
    assert both.merge is not None and Apply(max, {"a": AUROC(), "b": Ordered()}).merge is None
