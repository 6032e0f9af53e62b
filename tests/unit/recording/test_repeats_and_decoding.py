"""Findings that come from how one model call follows another, and the accounts behind them."""

import pytest
import torch
import work
from msgspec.structs import replace
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader
from unit.recording.test_model_findings import Encoder, findings

from evalkit import evaluate, profiling
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.ranking import findings_of
from evalkit.report.profile import record_of

pytestmark = pytest.mark.usefixtures("sampled_clock")


class Linear(nn.Linear):
    def __init__(self, seconds=0.02, sizes=(4, 4)):
        super().__init__(*sizes)
        self.seconds = seconds

    def forward(self, inputs):
        work.takes(self.seconds)
        return super().forward(inputs)


def trained(model, validate, epochs=4):
    optimiser = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], 0.1)
    with profiling() as profile:
        for _ in range(epochs):
            model(torch.ones(2, 4)).sum().backward(), optimiser.step()
            with torch.no_grad():
                validate()
    return profile


def repeated(profile):
    return [it.seconds for it in profile.findings if it.kind == "repeated-call"]


@pytest.mark.parametrize("teacher_is", ["frozen", "averaged", "given noise"])
def test_a_teacher_that_repeats_itself(teacher_is):
    def validate():
        teacher.weight.data += 0.01 * (teacher_is == "averaged")
        for inputs in loader:
            noise = torch.rand(4) * (teacher_is == "given noise")
            for net, given in ((model, inputs), (teacher, inputs + noise)):
                net(given)

    model, teacher, loader = Linear(), Linear(), DataLoader(torch.rand(10, 4), 2)
    expected = [approx(3 * 5 * 0.02, rel=0.05)] if teacher_is == "frozen" else []
    assert repeated(trained(model, validate)) == expected


def test_a_frozen_encoder_inside_the_model():
    model = nn.Sequential(Linear(0.03).requires_grad_(False), Linear(0.01))
    loader = DataLoader(torch.rand(10, 4), 2)
    profile = trained(model, lambda: [model(it) for it in loader])
    assert repeated(profile) == [approx(3 * 5 * 0.03, rel=0.05)]


def test_the_same_validation_twice_is_no_frozen_model():
    model, loader = Linear(), DataLoader(torch.rand(10, 4), 2)
    assert not findings(lambda: [model(it) for _ in range(3) for it in loader])


def test_nested_loaders_are_one_pass():
    def validate():
        for outer in DataLoader(torch.rand(16, 4), 4):
            for inner in DataLoader(outer, 2):
                model(inner)

    model = Linear()
    batches = trained(model, validate, epochs=2).batches()
    assert batches.validation.tolist() == [0] * 4 + [1] * 4


def test_validation_inside_the_training_loop_keeps_its_passes():
    model = Linear()
    with profiling() as profile:
        for inputs in DataLoader(torch.rand(6, 4), 2):
            model(inputs).sum().backward()
            with torch.no_grad():
                [model(it) for it in DataLoader(torch.rand(8, 4), 2)]
    assert profile.batches().validation.tolist() == [0] * 4 + [1] * 4 + [2] * 4


class DynamicCache:
    pass


class Decoder(nn.Module):
    def __init__(self, head_seconds=0.0):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), Linear(head_seconds, (4, 9))

    def forward(self, ids, cache=None):
        work.takes(0.01)
        return self.head(self.table(ids))

    def generate(self, ids, use_cache):
        cache = DynamicCache() if use_cache else None
        for _ in range(10):
            logits = self(ids[:, -1:] if use_cache else ids, cache=cache)
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)


@pytest.mark.parametrize(
    ("size", "use_cache", "head", "causes"),
    [
        (8, True, 0.02, []),
        (1, True, 0, ["batch size"]),
        (8, False, 0, ["cache"]),
        (8, False, 0.02, ["cache", "head"]),
        (1, False, 0, ["cache", "batch size"]),
    ],
)
@pytest.mark.parametrize("source", [DataLoader, torch.split])
def test_decoding(size, use_cache, head, causes, source):
    model = Decoder(head)
    with profiling() as profile, torch.no_grad():
        for ids in source(torch.randint(9, (4 * size, 6)), size):
            model.generate(ids, use_cache)
    assert [(it.kind, it.evidence["cause"]) for it in profile.findings] == [
        ("generation", it) for it in causes
    ]
    assert use_cache or profile.findings[0].fix == "use_cache=True"


def test_a_gpu_that_keeps_up_with_the_host_has_room_for_more_sequences():
    model = Decoder(0.02)
    with profiling() as profile, torch.no_grad():
        for ids in DataLoader(torch.randint(9, (32, 6)), 8):
            model.generate(ids, True)
    record = record_of(profile)
    calls = tuple(replace(it, device="cuda") for it in record.model_calls)
    (finding,) = findings_of(Analysis(replace(record, model_calls=calls)))
    assert (finding.kind, finding.fix) == ("generation", "batch_size=64") and not profile.findings


def test_sequences_that_only_get_longer_are_no_decoding():
    model = Decoder()
    texts = [
        torch.randint(9, (1, length), generator=torch.manual_seed(length))
        for length in range(9, 40)
    ]
    assert "generation" not in findings(lambda: [model(it) for it in texts])


MASKS = {
    "causal": nn.Transformer.generate_square_subsequent_mask(32),
    "causal, of booleans": torch.ones(32, 32).triu(1).bool(),
    "causal, of ones": torch.ones(32, 32).tril(),
    "of tokens to predict": torch.arange(32 * 32).view(32, 32) % 7 == 0,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("size", [8, 32])
def test_other_masks_are_no_padding(mask, size):
    model, batches = Encoder(), torch.randint(9, (10, size, 32))
    assert not findings(lambda: [model(it, mask=MASKS[mask]) for it in batches])


class Steps(nn.Module):
    def forward(self, steps):
        work.takes(0.03)


@pytest.mark.parametrize("features", [(), (3,)])
@pytest.mark.parametrize("zeros", ["trail", "are anywhere"])
def test_signals_that_are_padded_with_zeros(features, zeros):
    model, real = Steps(), torch.arange(100) < torch.arange(10, 50, 5)[:, None]
    real = real if zeros == "trail" else torch.rand(8, 100) < 0.1
    batch = real.view(8, 100, *[1] * len(features)) * torch.ones(features)
    found = findings(lambda: [model(batch) for _ in range(8)])
    assert [(it.kind, it.changes_score) for it in found.values()] == [("padding", True)] * (
        zeros == "trail"
    )


@pytest.mark.parametrize("positions", [False, True])
def test_sorting_is_not_called_harmless_where_it_moves_the_positions(positions):
    mask = (torch.arange(120) < torch.tensor([120] + [15] * 7)[:, None]).flip(1).long()
    model, more = Encoder(), {"position_ids": mask.cumsum(1)} if positions else {}
    found = findings(lambda: [model(mask, attention_mask=mask, **more) for _ in range(8)])
    assert found["padding"].changes_score != positions


@pytest.mark.parametrize(("second", "is_twice"), [("a", True), ("b", False)])
def test_two_heads_are_no_double_forward(second, is_twice):
    def validate():
        for ids in torch.randint(9, (6, 2, 500)):
            model(ids, task="a")
            model(ids, task=second)

    model = Encoder()
    assert ("double-forward" in findings(validate)) == is_twice


@pytest.mark.parametrize("derives", [False, True])
def test_no_grad_is_not_advised_to_a_model_that_takes_gradients(derives):
    class Forces(Linear):
        def forward(self, inputs):
            energy = super().forward(inputs := inputs.detach().requires_grad_(derives)).tanh()
            return (
                torch.autograd.grad(energy.sum(), inputs, create_graph=True) if derives else energy
            )

    model = Forces()
    with profiling() as profile:
        [model(it) for it in torch.ones(8, 2, 4)]
    assert ("gradients" in [it.kind for it in profile.findings]) != derives


def test_a_models_plotting_method_is_not_predict():
    class Net(Linear):
        def plot(self, output):
            work.takes(0.1)

        def evaluate_and_plot(self, inputs):
            self.plot(self(inputs))

    model = Net()
    with profiling() as profile, torch.no_grad():
        [model.evaluate_and_plot(it) for it in DataLoader(torch.ones(16, 4), 2)]
    assert profile.seconds["predict"] == approx(0.16, rel=0.01)
    assert [(it.kind, it.seconds) for it in profile.findings] == [("pictures", approx(0.8, 0.01))]


@pytest.mark.parametrize("through", ["evaluate", "profiling"])
def test_a_slow_first_call_is_paid_once(through):
    class Compiles(list):
        reset = compute = lambda self: 0.0

        def update(self, *_):
            work.takes(0.001 if self else 2)
            self.append(1)

    model, metric, batches = Linear(0.05), Compiles(), [(torch.ones(2, 4), torch.ones(2))] * 12
    if through == "evaluate":
        found = evaluate(model, batches, {"m": metric}).profile.findings
    else:
        found = findings(lambda: [metric.update(model(it)) for it, _ in batches]).values()
    assert [(it.kind, it.seconds) for it in found] == [("first-call", approx(2, rel=0.01))]


def test_beams_inside_one_call_are_found_with_their_option():
    class Search(Decoder):
        def __init__(self, beam_size):
            super().__init__()
            self.beam_size = beam_size

        def forward(self, sounds):
            ids = torch.zeros(len(sounds) * self.beam_size, 1).long()
            for _ in range(10):
                work.takes(0.01)
                ids = self.head(self.table(ids)).argmax(-1)

    model = Search(5)
    found = findings(lambda: [model(it) for it in DataLoader(torch.ones(16, 3), 4)])
    assert [(it.option, it.fix) for it in found.values()] == [
        ("Search.beam_size = 5", "beam_size=1")
    ]


def test_a_layer_that_is_unfrozen_later_is_not_frozen():
    def validate():
        [model(it) for it in loader]
        epochs.append(model[0].weight.data.add_(0.01 * (len(epochs) > 4)))

    model, epochs = nn.Sequential(Linear().requires_grad_(False), Linear()), []
    loader = DataLoader(torch.rand(10, 4), 2)
    assert repeated(trained(model, validate, epochs=8)) == []


def test_the_longest_batch_is_no_first_call():
    model = Encoder()
    assert not findings(lambda: [model(torch.ones(2, it).long()) for it in (9000, 900, 800, 700)])


@pytest.mark.parametrize("has_targets", [False, True])
def test_sorting_is_not_harmless_where_the_targets_are_kept_elsewhere(has_targets):
    mask = (torch.arange(120) < torch.tensor([120] + [15] * 7).repeat(8)[:, None]).long()
    data = list(zip(mask, mask, *[mask[:, 0]] * has_targets, strict=True))
    model = Encoder()
    found = findings(lambda: [model(it[0], attention_mask=it[1]) for it in DataLoader(data, 8)])
    assert found["padding"].changes_score != has_targets
