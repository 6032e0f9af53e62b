"""Unedited loops. Code gets its phase from its position around the model calls."""

import array
import contextlib
import linecache
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import work
from helpers import Total, numbered
from torch import nn
from torch.utils.data import DataLoader
from work import exactly

import evalkit
from evalkit import evaluate, profiling

pytestmark = pytest.mark.usefixtures("sampled_clock")
X = torch.ones(2, 4)


class Net(nn.Linear):
    def __init__(self, seconds=0.005):
        super().__init__(4, 2)
        self.seconds = seconds

    def forward(self, inputs):
        work.takes(self.seconds)
        return super().forward(inputs)


SOURCES = {
    "loader": lambda count: DataLoader(torch.ones(2 * count, 4), 2),
    "list": lambda count: [X] * count,
}
sources = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def profiled(function, *arguments):
    with profiling() as profile, torch.no_grad():
        function(*arguments)
    return profile


def source_of(finding):
    return linecache.getline(finding.file, finding.line).strip()


def by_kind(profile):
    return {finding.kind: finding for finding in profile.findings}


def shares(profile, *phases):
    return [profile.seconds[phase] / profile.wall for phase in phases]


@sources
def test_work_in_the_loop_is_accumulate_and_work_after_it_is_compute(source):
    def nms(output):
        work.takes(0.04)

    def build_curves():
        work.takes(0.4)

    def validate(net):
        for inputs in source(10):
            nms(net(inputs))
        build_curves()

    profile = profiled(validate, Net(0.02))
    assert shares(profile, "accumulate", "compute", "unaccounted") == exactly([0.4, 0.4, 0])
    found = by_kind(profile)
    assert found["slow-metric"].function.endswith(".nms")
    assert found["slow-compute"].function.endswith(".build_curves")
    table = profile.batches()
    assert (table.batch.tolist(), set(table.samples)) == (list(range(10)), {2})
    assert table.predict.tolist() == exactly([0.02] * 10)
    assert table.accumulate.tolist() == exactly([0.04] * 10)


@sources
def test_nothing_can_overlap_a_call_after_the_loop_whatever_its_name(source):
    class Metric:
        def accumulate(self):
            work.takes(0.4)

        def summarize(self):
            pass

    def validate(net):
        [net(inputs) for inputs in source(10)]
        Metric().accumulate()

    profile = profiled(validate, Net(0.02))
    assert list(by_kind(profile)) == ["slow-compute"]
    assert profile.forecast()["thread"] >= 0.95 * profile.wall


def test_any_method_of_a_model_is_predict():
    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.users = nn.Embedding(9, 4)

        def rank_all(self, users):
            vectors = self.users(users)
            work.takes(0.04)
            return vectors @ X.T

    model = Recommender()
    profile = profiled(lambda: [model.rank_all(torch.tensor([user])) for user in range(9)])
    assert shares(profile, "predict") == exactly([1]) and len(profile.batches()) == 9


def test_calls_in_an_inner_loop_belong_to_one_batch():
    class Ranker(nn.ModuleList):
        def look_up(self, *inputs):
            return [part(it) for part, it in zip(self, inputs, strict=False)]

        def rank(self, inputs):
            return self.look_up(inputs, inputs), self.look_up(inputs[:1])

    model = Ranker([Net(0), Net(0)])
    batches = profiled(lambda: [model.rank(inputs) for inputs in [X] * 300]).batches()
    assert batches.samples.tolist() == [2] * 300


def test_getting_a_batch_without_a_loader_is_data():
    def get_batch():
        work.takes(0.03)
        return X

    def validate(net):
        count = 0
        while count < 10:
            inputs = get_batch()
            net(inputs)
            count += 1

    profile = profiled(validate, Net(0.03))
    assert shares(profile, "data", "predict") == exactly([0.5, 0.5])
    gain = by_kind(profile)["starved"].evidence["prefetch_gain"]
    assert gain == pytest.approx(0.27, abs=0.02)  # less this machine's cost of a hand-over


@sources
def test_set_up_is_blamed_on_its_own_line_though_others_are_slower(source):
    def validate(net):
        work.takes(0.4)
        for inputs in source(5):
            net(inputs), work.takes(0.1)
        work.takes(0.5)

    setup = by_kind(profiled(validate, Net()))["setup"]
    assert (source_of(setup), setup.seconds) == ("work.takes(0.4)", exactly(0.4))


def test_a_function_of_several_slow_lines_beats_one_slower_line():
    def wait(seconds):
        work.takes(seconds)

    def several():
        wait(0.2)
        wait(0.2)
        wait(0.2)

    def validate(net):
        wait(0.3)
        several()
        [net(inputs) for inputs in [X] * 3]

    setup = by_kind(profiled(validate, Net()))["setup"]
    assert setup.function.endswith(".several") and source_of(setup) == "wait(0.2)"


def test_each_epoch_is_a_pass_and_a_loader_may_read_ahead():
    def ahead(loader):
        waiting = []
        for batch in loader:
            yield from waiting
            waiting = [batch]
        yield from waiting

    def validate(net):
        for _ in range(3):
            for inputs in ahead(DataLoader(torch.ones(7, 4), 2)):
                net(inputs), net(-inputs)

    table = profiled(validate, Net()).batches()
    assert table.groupby("validation").samples.agg(list).tolist() == [[2, 2, 2, 1]] * 3


def test_the_tree_goes_through_submodules_and_a_slow_part_is_named():
    def suppress(boxes):
        work.takes(0.05)

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Sequential(Net(0.01)), Net(0.02)

        def forward(self, inputs):
            return suppress(self.encoder(inputs) + self.decoder(inputs))

    model = Detector()
    profile = profiled(lambda: [model(inputs) for inputs in [X] * 12])
    tree = profile.tree().query("phase == 'predict'").set_index("name").seconds
    names = ["encoder (Sequential)", "encoder.0 (Net)", "decoder (Net)", suppress.__qualname__]
    assert (tree[names] / tree["predict"]).tolist() == exactly([1 / 8, 1 / 8, 2 / 8, 5 / 8])
    assert tree["predict"] == profile.seconds["predict"]
    assert profile.findings[0].evidence["part"] == suppress.__qualname__


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.decode()

    def decode(self):
        work.takes(0.04)
        return X[0]


def test_evaluate_gets_the_same_diagnosis_and_the_scores():
    batches = DataLoader(Slow(), collate_fn=lambda rows: (torch.stack(rows), 0))
    profile = evalkit.evaluate(
        Net(0.04), batches, {"m": evalkit.metrics.Mean(lambda *_: 1.5)}
    ).profile
    starved = profile.findings[0]
    assert (starved.function, starved.fix, profile.scores) == (
        "Slow.decode",
        "prefetch=2",
        {"m": 1.5},
    )


def test_a_snapshot_can_be_taken_from_any_thread_and_changes_nothing():
    net = Net()
    with profiling() as profile, torch.no_grad(), ThreadPoolExecutor(1) as threads:
        counts = []
        for inputs in SOURCES["loader"](4):
            net(inputs)
            counts.append(len(threads.submit(profile.snapshot).result().batches()))
    assert counts == [1, 2, 3, 4] and profile.summary().calls["predict"] == 4
    assert profile.snapshot().wall == profile.wall


def test_the_loop_goes_on_while_a_snapshot_is_still_copying_its_logs(monkeypatch):
    def slow_copy(source, *args, real=np.array, **kwargs):
        if isinstance(source, array.array):
            being_read.append(memoryview(source))
        return real(source, *args, **kwargs)

    net, being_read = Net(), []
    monkeypatch.setattr(np, "array", slow_copy)
    with profiling() as profile, torch.no_grad():
        for inputs in SOURCES["loader"](4):
            net(inputs)
            profile.snapshot()
    assert being_read and len(profile.batches()) == 4


def test_what_evaluate_does_after_the_loop_is_not_the_users_compute(monkeypatch):
    @contextlib.contextmanager
    def slow_to_restore(*_):
        yield
        work.takes(0.2)

    monkeypatch.setattr("evalkit.evaluation.loop.restoring", slow_to_restore)
    seconds = evaluate(torch.nn.Identity(), numbered(4), {"m": Total()}).profile.seconds
    assert [seconds["compute"], seconds["profiler"]] == exactly([0, 0.2])


def test_a_single_batch_beside_a_loaders_pass_is_no_pass():
    def validate(net):
        net(torch.ones(64, 4))
        for batch in SOURCES["loader"](5):
            net(batch)
        net(net(X).repeat(1, 2))

    table = profiled(validate, Net()).batches()
    assert table.samples.tolist() == [2] * 5 and set(table.validation) == {0}


def test_a_call_after_each_epochs_pass_does_not_take_the_pass_over():
    def loss(output):
        work.takes(0.02)

    def validate(net):
        for batch in SOURCES["loader"](10):
            loss(net(batch))

    def epochs(net):
        for _ in range(2):
            validate(net)
            net(X)

    profile = profiled(epochs, Net())
    assert profile.batches().validation.tolist() == [0] * 10 + [1] * 10
    assert [profile.seconds["accumulate"], profile.seconds["data"]] == exactly([0.4, 0])
