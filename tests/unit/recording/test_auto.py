"""Unedited code. What is recognised in it, and which line is blamed."""

import builtins
import copy
import io
import linecache
import sys

import pytest
import torch
import torchmetrics
import work
from helpers import script
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader, dataloader
from work import exactly

from evalkit import profiling, timed

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
    pytest.mark.usefixtures("sampled_clock"),
]


class Net(nn.Module):
    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds, self.layer, self.dropout = seconds, nn.Linear(4, 2), nn.Dropout(0.5)

    def forward(self, inputs):
        work.takes(self.seconds)
        return self.dropout(self.layer(inputs))

    def predict(self, inputs):
        return self.forward(inputs.clone()).argmax(1)


def loader(batches=4, wait=0.0):
    def collate(rows):
        work.takes(wait)
        return torch.stack(rows), torch.zeros(len(rows), dtype=torch.long)

    return DataLoader(list(torch.randn(batches * 2, 4)), batch_size=2, collate_fn=collate)


def parse(path):
    with open(path) as file:
        work.takes(0.08)
        return file.read()


class Scorer:
    def __init__(self, path=None):
        self.text = parse(path) if path else work.takes(0.08)

    def update(self, output):
        work.takes(0.04)

    def compute(self):
        work.takes(0.15)


def kinds(profile):
    return [finding.kind for finding in profile.findings]


def test_a_line_that_also_imports_something_is_still_blamed_for_its_reads(tmp_path, monkeypatch):
    script(tmp_path, "import work; work.takes(0.2)", "slow_parser.py")
    monkeypatch.syspath_prepend(tmp_path)

    class Lazy(Scorer):
        def __init__(self):
            import slow_parser

            super().__init__(slow_parser.__file__)

    model = Net().eval()
    with profiling() as profile, torch.no_grad():
        [Lazy() for _ in range(4)]
        [model(inputs) for inputs, _ in loader()]
    del sys.modules["slow_parser"]
    assert "repeated-read" in kinds(profile)


def test_set_up_that_is_no_scorer_is_blamed_on_the_validation_line(tmp_path):
    (path := tmp_path / "a").touch()

    def vocabulary():
        first = parse(path)
        return first + parse(path)

    def validate(model):
        words = vocabulary()
        return words, [model(inputs) for inputs, _ in loader()]

    def main():
        return validate(Net().eval())

    with profiling() as profile, torch.no_grad():
        main()
    assert profile.hotspots().source[0] == "words = vocabulary()"


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_library_that_opens_a_file_several_times_reads_it_once(tmp_path, epochs):
    import nibabel

    for name in "abc":
        nibabel.Nifti1Image(torch.ones(2, 2, 2).numpy(), None).to_filename(
            tmp_path / f"{name}.nii.gz"
        )
    with profiling() as profile:
        for path in sorted(tmp_path.iterdir()) * epochs:
            nibabel.load(path).get_fdata(), work.takes(0.03)
    found = [it.evidence for it in profile.findings if it.kind == "repeated-read"]
    assert [(it["opens"], it["repeats"]) for it in found] == [(9, 6)] * (epochs > 1)


@pytest.mark.parametrize("reads", [2, 40])
def test_a_line_of_the_loop_is_blamed_only_for_the_batches_in_which_it_reads(tmp_path, reads):
    (path := tmp_path / "a").touch()

    def score(step):
        if step < reads:
            path.read_text()
        work.takes(0.02)

    model = Net().eval()
    with profiling() as profile, torch.no_grad():
        for step, (inputs, _) in enumerate(loader(40)):
            model(inputs)
            score(step)
    assert ("repeated-read" in kinds(profile)) == (reads == 40)


def test_an_unrecognised_scorer_is_no_reason_to_stay_serial():
    model = Net().eval()
    with profiling() as profile, torch.no_grad():
        for inputs, _ in loader(10):
            model(inputs)
            work.takes(0.05)
    assert "model's outputs" in profile.verdict and "stay serial" not in profile.verdict
    (unknown,) = profile.findings
    assert unknown.kind == "slow-metric"
    assert linecache.getline(unknown.file, unknown.line).strip() == "work.takes(0.05)"


def test_a_scorer_rebuilt_every_epoch_is_found():
    model = Net().eval()
    with profiling() as profile, torch.no_grad():
        for _ in range(4):
            Scorer()
            [model(inputs) for inputs, _ in loader()]
    assert "repeated-build" in kinds(profile)
    assert [profile.stages["before"], profile.stages["in"]] == exactly([0.32, 0])


def test_library_metrics_are_recognised_by_name():
    class Slow(torchmetrics.SumMetric):
        def __init__(self):
            super().__init__()
            work.takes(0.1)

        def update(self, value):
            work.takes(0.05)

        def compute(self):
            work.takes(0.1)
            return self.sum_value

    with profiling() as profile:
        metric = Slow()
        for _ in range(3):
            metric.update(1.0)
        metric.compute()
    named = profile.spans().query("name == 'Slow'")
    assert set(named.phase) == {"scorer-init", "accumulate", "compute"}


def test_predict_methods_and_second_passes_are_found_without_a_loader():
    model = Net(0.03).eval()
    with profiling() as profile, torch.no_grad():
        for inputs in torch.randn(8, 2, 4):
            model(inputs)
            model.predict(inputs)
    assert profile.seconds["predict"] == exactly(0.48)
    (finding,) = (it for it in profile.findings if it.kind == "double-forward")
    assert linecache.getline(finding.file, finding.line).strip() == "model.predict(inputs)"
    assert finding.seconds == exactly(0.24)


def test_a_healthy_loop_gets_no_finding():
    model, batches = (
        Net(0.05).eval(),
        [torch.ones(2, 4)] * 6,
    )  # the same input, but only once a step
    with profiling() as profile, torch.no_grad():
        for inputs in batches:
            model(inputs)
            model(-inputs)
    assert profile.findings == []
    assert "stay serial" in profile.verdict
    assert "Background metrics" not in str(profile)  # no metric was seen


@pytest.mark.parametrize(("training", "grad"), [(True, False), (False, True)])
def test_modes_left_on_are_found(training, grad):
    model = Net(0.01).train(training)
    with profiling() as profile, torch.set_grad_enabled(grad):
        [model(inputs) for inputs, _ in loader()]
    assert ("train-mode" in kinds(profile), "gradients" in kinds(profile)) == (training, grad)
    assert any(finding.changes_score for finding in profile.findings) == training


@pytest.mark.parametrize("with_loader", [True, False])
def test_validation_is_told_from_training(with_loader):
    model = Net(0.04)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    source = loader if with_loader else lambda count: [(torch.randn(2, 4), 0)] * count
    with profiling() as profile:
        for _ in range(2):
            for inputs, _ in source(6):
                model.train()(inputs).sum().backward()
                optimiser.step()
            with torch.no_grad():
                [model.eval()(inputs) for inputs, _ in source(2)]
    spans = profile.spans().query("source == 'recognised'")
    fetches = 2 * (1 + 6 + 1) * with_loader  # an epoch's start, its batches and its end
    assert spans.phase.value_counts()[["training", "predict"]].tolist() == [12 + fetches, 4]
    assert len(spans.query("phase == 'training' and seconds >= 0.04")) == 12
    assert profile.verdict.startswith("Validation took")
    assert not {"gradients", "train-mode"} & set(kinds(profile))


def test_explicit_phases_win():
    with profiling() as profile, timed.phase("mine"):
        [Net(0.02)(inputs) for inputs, _ in loader()]
    assert set(profile.spans().query("source != 'sampled'").phase) == {"mine"}


def test_nothing_is_changed_or_left_installed():
    def installed():
        return [
            *(builtins.open, io.open, nn.Module._compiled_call_impl, DataLoader.__iter__),
            *(dataloader._BaseDataLoaderIter.__next__, sys.getswitchinterval(), sys.gettrace()),
            *(sys.meta_path[:], dict(_global_optimizer_post_hooks)),
        ]

    def run():
        torch.manual_seed(0)
        model = copy.deepcopy(Net(0.01))
        outputs = [model(inputs) for inputs, _ in loader()]
        return torch.cat([*outputs, torch.jit.script(nn.Linear(2, 2))(outputs[0])])

    before, expected = installed(), run()
    with profiling(), profiling():
        assert torch.equal(run(), expected)
    assert installed() == before


def test_a_lazy_layers_first_call_is_timed():
    model = torch.nn.LazyLinear(2).eval()
    with profiling() as profile, torch.no_grad():
        for inputs in torch.utils.data.DataLoader(torch.ones(6, 3), 2):
            model(inputs)
    assert len(profile.spans().query("phase == 'predict' and source == 'recognised'")) == 3
