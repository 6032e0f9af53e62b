import copy
import math
import threading

import pytest
import torch
import torchmetrics
from contests import METRICS, Counting, Hits, contest
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import evalkit
from evalkit import EvalkitWarning, InputError, Settings, best_of
from evalkit.metrics import AUROC, Apply, Classification, Mean, PerBatch

BY_ACCURACY = {"monitor": "c/accuracy"}
KINDS = {
    "c/accuracy": Classification(3),
    "c/f1": Classification(3),
    "c/inner/iou": Apply(lambda *it: it, {"inner": Classification(3)}),
    "auroc": Apply(lambda output, target: (output.softmax(1), target), AUROC(num_classes=3)),
    "batch loss": Mean(F.cross_entropy),
    "own loss": Mean(nn.CrossEntropyLoss(reduction="none")),
    "torchmetrics": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
    "no merge": Hits(),
}


@pytest.mark.parametrize("name", KINDS)
def test_any_metric_gives_the_true_winner_and_its_plain_score_for_less_work(name):
    (models, loader), metrics = contest(), {name.split("/")[0]: KINDS[name]}
    state = torch.get_rng_state()
    ranking = best_of(models, loader, metrics, monitor=name)
    assert Counting.rows < 0.5 * 5 * 2000 and Counting.rows == pytest.approx(ranking.work * 1e4)
    assert torch.equal(state, torch.get_rng_state()) and all(it.training for it in models.values())
    assert ranking.best == 0.0 and ranking.tied == [] and ranking.results[0.0].complete
    assert ranking.results[0.0].scores == evalkit.evaluate(models[0.0], loader, metrics).scores


@pytest.mark.parametrize("name", ["c/f1", "no merge", "batch loss"])
def test_a_dropped_candidates_result_is_that_of_its_part(name):
    (models, loader), metrics = contest(noise=(0.0, 0.3)), {name.split("/")[0]: KINDS[name]}
    result = best_of(models, loader, metrics, monitor=name, seed=3).results[0.3]
    part = evalkit.evaluate(models[0.3], loader, metrics, subset=result.samples, seed=3)
    assert 40 <= result.samples < 2000 and not result.complete and "partial" in repr(result)
    assert result.scores == pytest.approx(part.scores)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "thread"},
        {"strategy": "auto"},
        {"prefetch": 2},
        {"settings": Settings(batch_size=7)},
        {"intervals": True},
    ],
    ids=str,
)
def test_evaluates_options_change_nothing(options):
    tables = [best_of(*contest(), METRICS, **BY_ACCURACY, **it).table for it in ({}, options)]
    assert tables[0].equals(tables[1])


def test_the_verdict_names_the_winner_those_as_good_and_the_work_saved():
    models, loader = contest(noise=(0.0, 0.001, 1.0, 2.0))
    ranking = best_of(models | {"$x^": models[2.0]}, loader, METRICS, **BY_ACCURACY, within=0.03)
    assert {ranking.best, *ranking.tied} == {0.0, 0.001} and ranking.work < 0.4
    assert f"could not be told apart from {ranking.tied[0]}." in ranking.verdict
    assert (
        f"saved {1 - ranking.work:.0%}" in ranking.verdict and "to within 0.03" in ranking.verdict
    )
    assert list(ranking.table.verdict) == ["best", "tied", "worse", "worse", "worse"]
    assert (ranking.table.high.iloc[1:] <= 0.03).all()
    ranking.plot().figure.canvas.draw()


def test_equal_candidates_are_tied_and_one_alone_is_only_scored():
    models, loader = contest(300, noise=(0.2,))
    twins = best_of(
        {"a": models[0.2], "b": copy.deepcopy(models[0.2])}, loader, METRICS, **BY_ACCURACY
    )
    assert (twins.best, twins.tied) == ("a", ["b"])
    alone = best_of(models, loader, METRICS, **BY_ACCURACY)
    assert alone.work == 1 and alone.results[0.2].samples == 300 and "saved nothing" in repr(alone)


def by_table(*columns):
    """Candidates that give these errors."""
    models = {at: nn.Embedding.from_pretrained(it[:, None]) for at, it in enumerate(columns)}
    places = torch.arange(len(columns[0]))
    return models, DataLoader(TensorDataset(places, places), 100)


ERROR = {"error": Mean(lambda output, _: output[:, 0], higher_is_better=False)}


@pytest.mark.parametrize("bad", [1e4, math.nan])
def test_a_leader_that_fails_on_one_sample_does_not_win(bad):
    errors = torch.rand(3000, generator=torch.Generator().manual_seed(0))
    spoilt = errors.clone()
    spoilt[1234] = bad
    models, loader = by_table(errors + 0.2, errors + 0.1, errors + 0.3)
    models["leader"] = lambda places: spoilt[places, None]
    assert [best_of(models, loader, ERROR, seed=it).best for it in range(3)] == [1] * 3


def test_a_sum_is_not_judged_on_the_scale_of_a_part():
    errors = torch.rand(1000, generator=torch.Generator().manual_seed(0))
    total = {"total": PerBatch(lambda output, _: output.sum().item(), sum)}
    flat = torch.full([1000], errors.mean().item() - 0.01)
    job = by_table(errors, flat, errors.flip(0))
    assert {best_of(*job, total, mode="min", within=5, seed=it).best for it in range(4)} == {1}


def test_a_score_that_depends_on_the_batches_is_that_of_the_loaders_own():
    rising = torch.arange(6000.0) / 6000
    zigzag = 0.3 * (torch.arange(6000.0) % 2)
    spread = {"spread": Mean(lambda output, _: output.max() - output.min(), lambda o, _: len(o))}
    assert best_of(*by_table(zigzag, rising), spread, mode="min").best == 1


def test_groups_are_drawn_whole_and_count_once():
    chance = torch.Generator().manual_seed(0)
    first, second = (torch.rand(60, generator=chance).repeat_interleave(40) for _ in "12")
    job = by_table(first, second - second.mean() + first.mean() + 0.02, first + 1)
    names = {"groups": lambda batch: batch[1] // 40, "ids": lambda batch: batch[1]}
    ranking = best_of(*job, ERROR, **names, seed=1)
    assert (ranking.best, ranking.tied) == (0, [1]) and best_of(*job, ERROR).tied == []
    assert set(ranking.results[2].cases.groupby("group").size()) == {40}
    assert ranking.results[2].samples < 600


@pytest.mark.parametrize("name", ["c/accuracy", "batch loss"])
def test_a_checkpoint_that_diverged_is_dropped_at_once(name):
    (models, loader), metrics = contest(), {name.split("/")[0]: KINDS[name]}
    models[0.9].weight.data[:] = math.nan
    ranking = best_of(models, loader, metrics, monitor=name)
    assert ranking.best == 0.0 and ranking.table.verdict[0.9] == "diverged" and ranking.work < 0.5


def test_a_class_that_the_first_rounds_lack_only_delays_it():
    scores = torch.rand(1500, generator=torch.Generator().manual_seed(0))
    labels = (torch.arange(1500) % 100 == 7).long()
    models, _ = by_table(scores, scores + labels, scores + 0.3 * labels)
    loader = DataLoader(TensorDataset(torch.arange(1500), labels), 100)
    assert best_of(models, loader, {"auroc": AUROC()}).best == 1


def test_a_list_of_batches_is_drawn_by_whole_batches():
    models, loader = contest(batch_size=20)
    ranking = best_of(models, list(loader), METRICS, monitor="c/f1")
    assert ranking.best == 0.0 and ranking.work < 0.5


class Stream(IterableDataset):
    def __iter__(self):
        return iter(contest(200)[1].dataset)


def test_a_stream_is_scored_in_full_and_a_warning_says_how_to_save_that():
    models = contest(200, noise=(1.5, 0.0, 0.001))[0]
    with pytest.warns(EvalkitWarning, match="Use a dataset with __getitem__"):
        ranking = best_of(models, DataLoader(Stream(), 20), METRICS, **BY_ACCURACY)
    assert {ranking.best, *ranking.tied} == {0.0, 0.001} and ranking.work == 1


def test_a_metric_that_cannot_be_copied_is_built_for_each_candidate():
    def build():
        (metric := Hits()).waiting = (it for it in ())
        return {"hits": metric}

    with pytest.warns(EvalkitWarning, match="cannot be copied"):
        assert best_of(*contest(200), build).best == 0.0


def test_a_network_inside_a_metric_is_not_copied_for_each_candidate_and_block():
    from evalkit.evaluation.choosing.tallies import twin

    (metric := Hits()).network, metric.seen = nn.Linear(2, 2), torch.zeros(1)
    assert twin(metric).network.weight is metric.network.weight
    assert twin(metric).seen is not metric.seen


@pytest.mark.parametrize("calls", [24, 27, 32])
def test_ctrl_c_gives_the_ranking_so_far_and_the_model_its_weights(calls):
    (models, loader), left = contest(), iter(range(calls, -1, -1))
    model, threads = Counting(6, 3), threading.active_count()
    before = copy.deepcopy(model.state_dict())

    def predict(model, batch):
        if not next(left):
            raise KeyboardInterrupt
        return model(batch[0])

    states = {name: it.state_dict() for name, it in models.items()}
    with pytest.warns(EvalkitWarning, match="so far"):
        ranking = best_of(states, loader, METRICS, **BY_ACCURACY, model=model, predict=predict)
    assert not ranking.complete and ranking.verdict.startswith(
        "Stopped early. Of 5 candidates, 0.0"
    )
    assert len(ranking.results) == 5 and not ranking.results[0.0].complete
    assert torch.equal(model.weight, before["weight"]) and threading.active_count() == threads
    assert all(map(repr, ranking.results.values())) and ranking.plot()


def test_the_bar_says_who_is_being_scored(capsys):
    best_of(*contest(200), METRICS, **BY_ACCURACY, progress=True)
    assert "best_of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "c/acc"}, "not a score. Choose one of: c/accuracy, c/precision"),
        ({"monitor": None}, "Choose one of: c/accuracy"),
        ({"within": -1}, "within must be"),
        ({"subset": 0.1}, "Each further option"),
        ({"mode": "best"}, "mode must be"),
        ({"candidates": {}}, "no candidates"),
        ({"candidates": {"weight": torch.zeros(1)}}, "dict by name"),
        ({"candidates": {"a": {"weight": torch.zeros(1)}}}, "as model="),
        ({"candidates": ["gone.pt"]}, "no checkpoint gone.pt"),
        ({"loader": iter([])}, "one-shot"),
        ({"loader": DataLoader([], 4)}, "no batches to score"),
        ({"loader": []}, "no batches to score"),
        ({"metrics": {"c": Mean(torch.add)}, "monitor": "c"}, "Pass mode="),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message):
    models, loader = contest(100)
    with pytest.raises(InputError, match=message):
        best_of(
            **{"candidates": models, "loader": loader, "metrics": METRICS} | BY_ACCURACY | options
        )
    assert Counting.rows == 0


def test_a_key_that_a_metric_does_not_give_is_refused_after_one_whole_pass_at_most():
    metrics = {"m": PerBatch(lambda *_: 1, lambda _: {"f1": 0.5})}
    with pytest.raises(InputError, match="Choose one of: m/f1"):
        best_of(*contest(), metrics, monitor="m/f2", mode="max")
    assert Counting.rows < 2500


class Recall(Hits):
    def update(self, output, target):
        self.hits += output[target == 1, 0].tolist()

    def compute(self):
        return sum(self.hits) / max(1, len(self.hits))


def test_a_ratio_of_rare_samples_without_merge_is_not_settled_by_a_few_of_them():
    chance = torch.Generator().manual_seed(0)
    models, _ = by_table(*((torch.rand(600, generator=chance) < it).float() for it in (0.5, 0.85)))
    loader = DataLoader(TensorDataset(torch.arange(600), (torch.arange(600) % 15 == 0).long()), 100)
    assert {best_of(models, loader, {"r": Recall()}, seed=it).best for it in range(15)} == {1}


def test_a_score_that_a_part_inflates_for_one_candidate_does_not_drop_it():
    def calibration(batches):
        errors = torch.cat(batches)
        return sum(errors[errors[:, 1] == it, 0].sum().abs() for it in range(30)) / len(errors)

    chance, bins = torch.Generator().manual_seed(0), torch.arange(3000) % 30
    errors = torch.randn(3000, generator=chance) * 0.5, torch.full([3000], 0.07)
    models = {at: torch.stack([it, bins], 1).__getitem__ for at, it in enumerate(errors)}
    job = models, by_table(errors[0])[1], {"ece": PerBatch(lambda output, _: output, calibration)}
    assert {best_of(*job, mode="min", seed=it).best for it in range(3)} == {0}


def test_if_no_candidate_has_a_score_none_is_best():
    models, loader = contest(300, noise=(0.0, 0.1))
    for model in models.values():
        model.weight.data[:] = math.nan
    with pytest.raises(InputError, match="No candidate has a number"):
        best_of(models, loader, {"loss": Mean(F.cross_entropy)})
