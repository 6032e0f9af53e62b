"""Each finding about the model, its metrics and its memory, with its cause and without."""

import pytest
import torch
import torchmetrics
import work
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader
from work import exactly

from evalkit import profiling
from evalkit.recording import drafting

pytestmark = pytest.mark.usefixtures("sampled_clock")


def findings(function):
    with profiling() as profile, torch.no_grad():
        function()
    return {finding.kind: finding for finding in profile.findings}


class Encoder(nn.Embedding):
    def __init__(self):
        super().__init__(9, 4)

    def forward(self, ids, **_):
        work.takes(ids.numel() * 4e-5)
        return super().forward(ids)


@pytest.mark.parametrize("told_by", ["attention_mask", "lengths", "padding"])
@pytest.mark.parametrize(("order", "width"), [(list, None), (sorted, 200), (sorted, None)])
def test_padding(told_by, order, width):
    if told_by != "attention_mask" and width:
        width = 120  # nothing else tells a fixed width from the longest sequence
    model, lengths = Encoder(), torch.tensor(order(([120] + [15] * 7) * 8))

    def validate():
        for batch in lengths.split(8):
            mask = torch.arange(width or batch.max()) < batch[:, None]
            ids = mask * (1 + torch.arange(mask.size(1)) % 8)
            model(ids, **{told_by: {"attention_mask": mask.long(), "lengths": batch}.get(told_by)})

    found = findings(validate).get("padding")
    if order is sorted and not width:
        assert found is None
    else:
        assert found.evidence["fixed_length"] == bool(width)
        assert found.evidence["tokens_left"] == approx(28.125 / (width or 120), abs=0.01)


def test_a_mask_that_is_passed_by_position_is_a_mask():
    class Masked(Encoder):
        def forward(self, ids, attention_mask):
            return super().forward(ids)

    model, mask = Masked(), (torch.arange(120) < torch.tensor([120] + [15] * 7)[:, None]).long()
    ids = mask * (1 + torch.arange(120) % 8)
    found = findings(lambda: [model(ids.clone(), mask) for _ in range(8)])["padding"]
    assert not found.changes_score and "no mask" not in found.message


def test_made_up_input_of_one_token_is_not_padding():
    model = Encoder()
    assert "padding" not in findings(lambda: [model(it) for it in torch.full((8, 8, 64), 5)])


class Conv2d(nn.Conv2d):
    def forward(self, inputs):
        work.takes(0.04)
        return super().forward(inputs)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("features", [(), ("bf16", "channels_last")])
def test_precision_and_memory_format_need_the_hardware(monkeypatch, features, tuned):
    monkeypatch.setattr(drafting, "cpu_features", lambda: features)
    model = nn.Sequential(Conv2d(3, 4, 3))
    model = model.to(memory_format=torch.channels_last) if tuned else model
    with torch.autocast("cpu", enabled=tuned):
        found = findings(lambda: [model(images) for images in torch.ones(8, 2, 3, 8, 8)])
    assert list(found) == ["memory-format", "precision"] * (bool(features) and not tuned)
    assert [it.changes_score for it in found.values()] == [False, True][: len(found)]


def test_passes_for_each_sample_are_counted():
    model, loader = Encoder(), DataLoader(torch.randint(9, (8, 400)), 2)

    def validate():
        for ids in loader:
            sum(model(ids.roll(shift, 1)) for shift in range(4))

    assert findings(validate)["slow-layer"].evidence == {"passes": 4}


@pytest.mark.parametrize("loss_first", [False, True])
def test_an_encoder_that_runs_for_the_loss_and_to_generate(loss_first):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = Encoder(), Encoder()

        def forward(self, ids, labels):
            return self.encoder(ids), self.decoder(labels)

        def generate(self, ids):
            self.encoder(ids, labels=ids[:, :9])
            return [self.decoder(ids[:, :end]) for end in (200, 201, 202)]

    def validate():
        for ids in torch.randint(9, (6, 2, 500)):
            if loss_first:
                model(ids, ids[:, :99])
            model.generate(ids)
            if not loss_first:
                model(ids, ids[:, :99])

    model = Translator()
    twice = findings(validate)["double-forward"]
    assert twice.seconds == exactly(6 * 0.04) and twice.evidence["module"] == "encoder"


def test_a_decoder_that_repeats_a_token_does_not_run_twice():
    def validate():
        for ids in torch.randint(9, (6, 500)):
            model(ids, past_key_values=cache)
            model(ids, past_key_values=cache)

    model, cache = Encoder(), type("DynamicCache", (), {})()
    assert "double-forward" not in findings(validate)


@pytest.mark.parametrize("call", ["__call__", "update"])
def test_calling_a_metric_where_update_would_do(call):
    class Costly(torchmetrics.MeanMetric):
        def compute(self):
            work.takes(0.03)
            return super().compute()

    model, metric = Encoder(), Costly()
    found = findings(
        lambda: [getattr(metric, call)(model(it)) for it in torch.ones(12, 500).long()]
    )
    assert (next(iter(found), "") == "metric-forward") == (call == "__call__")


@pytest.mark.parametrize("packs", [False, True])
def test_padding_costs_a_recurrent_layer_nothing_once_it_is_packed(packs):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = Encoder(), nn.GRU(4, 4, batch_first=True)

        def forward(self, ids, lengths):
            steps = self.table(ids)
            packed = nn.utils.rnn.pack_padded_sequence(steps, lengths, batch_first=True)
            return self.layer(packed if packs else steps)[1]

    model, lengths = Recurrent(), torch.tensor([120] + [15] * 7)
    ids = (torch.arange(120) < lengths[:, None]).long()
    assert ("padding" in findings(lambda: [model(ids, lengths=lengths) for _ in range(8)])) != packs


def test_a_phases_hotspots_add_up_to_its_time_in_the_ledger():
    model = Encoder()
    with profiling() as profile, torch.no_grad():
        for ids in torch.ones(30, 150).long():
            model(ids)
            work.takes(0.004)
    hotspots = profile.hotspots().groupby("phase").seconds.sum()
    for phase in ("predict", "accumulate"):
        assert hotspots[phase] == approx(profile.seconds[phase], rel=1e-6)
