import pytest
import torch
import torchmetrics
from contests import Hits

import evalkit
from evalkit import InputError
from evalkit.metrics import Apply, Classification, Dice, Mean, PerBatch
from evalkit.metrics.names import ScoreNames

METRICS = {
    "dice": Dice(2),
    "seg": Apply(lambda *it: it, {"c": Classification(2)}),
    "error": Mean(lambda output, target: (output != target).flatten(1).double().mean(1)),
    "f1": torchmetrics.F1Score("binary"),
}


@pytest.fixture(scope="module")
def result():
    masks = torch.rand(2, 30, 4, 5, generator=torch.Generator().manual_seed(0)).round().long()
    return evalkit.evaluate(torch.nn.Identity(), [tuple(masks)], METRICS, ids=lambda _: range(30))


def test_scores_are_flat_by_the_names_of_monitors_loggers_and_versus(result, tmp_path):
    names, scores = ScoreNames(METRICS), result.scores
    assert {"dice", "dice/iou", "seg/c/accuracy", "error", "f1"} <= scores.keys()
    assert all(map(names.check, scores)) and type(scores["f1"]) is float
    assert {name: names.numbers(result.metrics)[name] for name in scores} == scores
    assert set(result.versus(result).table.index) == scores.keys() - {"dice/cases", "dice/excluded"}
    result.save(tmp_path / "r.json")
    assert evalkit.Result.load(tmp_path / "r.json").scores == scores == result.profile.scores


def test_the_longer_name_of_a_score_still_works(result):
    names = ScoreNames(METRICS)
    assert result.scores["dice/dice"] == result.profile.scores["dice/dice"] == result.scores["dice"]
    assert names.numbers(result.metrics)["dice/dice"] == result.scores["dice"]
    assert names.mode("dice") == names.mode("dice/dice") == "max"


@pytest.mark.parametrize("name", ["seg", "seg/accuracy", "dice/f1", "error/mean", "F1", "f1/macro"])
def test_an_unknown_name_gets_those_that_are_known(result, name):
    with pytest.raises(InputError, match=r"Choose one of: dice, .*seg/c/accuracy.*error, f1"):
        ScoreNames(METRICS).check(name)
    with pytest.raises(KeyError, match="Choose one of: dice, dice/iou"):
        result.scores[name]


def test_only_its_scores_can_show_the_keys_of_a_metric_of_the_users():
    names = ScoreNames({"hits": Hits(), "all": PerBatch(max)})
    assert names.check("hits") and not names.check("all/f1")
    with pytest.raises(InputError, match="add the key"):
        names.check("hit")
