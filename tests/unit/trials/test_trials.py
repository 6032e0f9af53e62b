"""`trials=True` replays a few calls. Time is on a fake clock, so the true gains are known."""

import csv
import gc
import threading

import pytest
import torch
import work
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

from evalkit import Profile, profiling
from evalkit.changes.catalog import precision
from evalkit.report.profile import record_of
from evalkit.timing.record import TRIAL_SECONDS
from evalkit.trials import kept_calls

pytestmark = pytest.mark.usefixtures("sampled_clock")


LENGTHS = torch.tensor(([120] + [15] * 7) * 8)


class Encoder(nn.Embedding):
    def __init__(self, masks=True, each_call=0.0, each_token=4e-5):
        super().__init__(9, 4)
        self.masks, self.each_call, self.each_token = masks, each_call, each_token

    def forward(self, ids, attention_mask):
        work.takes(self.each_call + ids.numel() * self.each_token)
        mask = (attention_mask if self.masks else ids >= 0)[..., None]
        return (super().forward(ids) * mask).sum(1) / mask.sum(1)


def tried(model, side="right", all_lengths=LENGTHS):
    with profiling(trials=True) as profile:
        with torch.no_grad():
            for lengths in all_lengths.split(8):
                mask = torch.arange(lengths.max()) < lengths[:, None]
                mask = mask if side == "right" else mask.flip(1)
                model(mask * (1 + torch.arange(mask.size(1)) % 8), attention_mask=mask.long())
        model.train()
    return profile


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_measured_and_saved(side, tmp_path):
    model, state = Encoder().eval(), torch.get_rng_state()
    tried(model, side).save(tmp_path / "profile.json")
    profile = Profile.load(tmp_path / "profile.json")
    (finding,) = profile.findings
    assert (finding.kind, finding.basis, finding.changes_score) == ("padding", "measured", False)
    assert finding.evidence["speedup"] == approx(120 / 28.125, rel=0.2)
    assert "with the same outputs" in finding.message and "By a trial" in profile.verdict
    assert model.training and torch.equal(state, torch.get_rng_state())


def padding_findings(model, lengths):
    return [it for it in tried(model.eval(), all_lengths=lengths).findings if it.kind == "padding"]


@pytest.mark.parametrize(("each_call", "each_token"), [(0, 4e-5), (0.02, 4e-5), (0.04, 0)])
def test_sorting_is_credited_only_with_time_that_goes_with_the_tokens(each_call, each_token):
    lengths = torch.tensor(([120] * 3 + [15] * 5) * 32 + ([120] + [15] * 7) * 200)
    before, after = (
        sum(each_call + 8 * int(batch.max()) * each_token for batch in it.split(8))
        for it in (lengths, lengths.sort().values)
    )
    found = padding_findings(Encoder(True, each_call, each_token), lengths)
    assert [it.seconds for it in found] == ([approx(before - after, 0.05)] if each_token else [])


def test_first_calls_without_padding_measure_nothing():
    (finding,) = padding_findings(Encoder(), torch.tensor([60, 61] * 128 + LENGTHS.tolist() * 20))
    assert finding.basis != "measured" and "too little padding" in finding.message


def test_a_model_that_ignores_its_mask_is_found_out():
    profile = tried(Encoder(masks=False).eval())
    (finding,) = profile.findings
    assert "That may change the score" in profile.verdict
    assert finding.changes_score and "does not use its padding mask" in finding.message


class Counting(Encoder):
    def __init__(self, where):
        super().__init__()
        self.where, self.count, self.seen = where, 0, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, ids, attention_mask):
        self.count += self.where == "number"
        self.seen += [0] * (self.where == "list")
        if self.where == "buffer":
            self.total += 1
        return super().forward(ids, attention_mask)


@pytest.mark.parametrize("where", ["number", "list", "buffer", "hook"])
def test_a_trial_leaves_the_models_state_as_it_was(where):
    model, hooked = Counting(where).eval(), []
    if where == "hook":
        model.register_forward_hook(lambda *_: hooked.append(0))
    (finding,) = (it for it in tried(model).findings if it.kind == "padding")
    assert model.count + len(model.seen) + model.total + len(hooked) == 8
    assert ("There was no trial" in finding.message) == (where == "hook")


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(kept_calls, "MOST_BYTES", 1000)
    assert "too large to keep" in tried(Encoder().eval()).findings[0].message


class Linear(nn.Linear):
    def forward(self, inputs):
        work.takes(len(inputs) * 0.0075 / (self.gain if torch.is_autocast_enabled("cpu") else 1))
        return super().forward(inputs)


@pytest.mark.parametrize("gain", [3, 1])
def test_a_change_that_does_not_help_is_no_longer_advised(gain, monkeypatch):
    monkeypatch.setattr(precision, "cpu_features", lambda: ("bf16",))
    model = Linear(16, 16)
    model.gain = gain
    with profiling(trials=True) as profile, torch.no_grad():
        for inputs in torch.rand(10, 4, 16):
            model(inputs)
    assert [(it.kind, it.basis) for it in profile.findings] == [("precision", "measured")] * (
        gain > 1
    )
    for finding in profile.findings:
        assert finding.seconds == approx(profile.seconds["predict"] * 2 / 3, rel=0.15)
        assert 0 < finding.evidence["output_change"] < 0.05 and "estimate" not in finding.message


def small_batches(function, layout=torch.clone):
    class Slow(nn.Module):
        def forward(self, inputs):
            work.takes(0.001)
            return function(inputs)

    model = Slow()
    with profiling(trials=True) as profile:
        for inputs in DataLoader(torch.rand(400, 4), 2):
            model(layout(inputs))
    return next(it for it in profile.findings if it.kind == "small-batches")


def test_larger_batches_are_measured():
    finding = small_batches(torch.sin)
    assert (finding.basis, finding.changes_score) == ("measured", False)
    assert finding.evidence["speedup"] == approx(64, rel=0.01)


def test_a_trial_does_not_vouch_for_a_model_that_mixes_samples():
    finding = small_batches(lambda inputs: inputs - inputs.mean(0))
    assert finding.changes_score and "depends on the others in its batch" in finding.message


def test_outputs_that_cannot_be_compared_are_not_vouched_for():
    finding = small_batches(lambda inputs: inputs.sum())
    assert finding.changes_score and "could not be compared" in finding.message


@pytest.mark.parametrize(
    "function",
    [lambda it: it @ it.T, lambda it: (it, (it @ it.T).logsumexp(1).mean())],
    ids=["similarities", "contrastive loss"],
)
def test_a_trial_does_not_vouch_for_negatives_from_the_batch(function):
    finding = small_batches(function)
    assert finding.changes_score and "depends on" in finding.message


@pytest.mark.parametrize(
    "function",
    [lambda it: (it, it.mean(), it.sum()), lambda it: it.sum(1).squeeze()[:]],
    ids=["losses", "fails alone"],
)
def test_what_is_each_samples_own_is_vouched_for(function):
    assert "with the same outputs" in small_batches(function).message


@pytest.mark.parametrize("layout", [lambda it: it.flatten()[:7], lambda it: it.T[:3]])
def test_there_is_no_trial_where_the_rows_are_not_the_samples(layout):
    finding = small_batches(lambda inputs: inputs[0], layout)
    assert (finding.basis, finding.changes_score) == ("estimated", False)
    assert "first axis of its input" in finding.message


@pytest.mark.parametrize("masks", [True, False])
def test_batches_of_one_are_padded_for_a_trial(masks):
    model = Encoder(masks, each_call=0.002).eval()
    with profiling(trials=True) as profile, torch.no_grad():
        for ids in DataLoader([torch.arange(1, 3 + it % 7).repeat(5) for it in range(200)]):
            model(ids, attention_mask=torch.ones_like(ids))
            work.takes(2e-4)
    (trial,) = (it for it in record_of(profile).trials if it.kind == "small-batches")
    assert (trial.output_change == 0) == masks and ("is padded" in trial.note) != masks


def test_a_loss_over_tokens_is_not_vouched_for():
    class WithLoss(Encoder):
        def forward(self, ids, attention_mask):
            loss = (attention_mask.cumsum(1) * attention_mask).sum() / attention_mask.sum()
            return {"loss": loss, "logits": super().forward(ids, attention_mask)}

    (finding,) = (it for it in tried(WithLoss().eval()).findings if it.kind == "padding")
    assert finding.changes_score and "weigh each batch's loss by its tokens" in finding.message


def test_a_decoders_cache_is_no_output():
    class KeyCache(list):
        pass

    finding = small_batches(lambda it: {"logits": it, "past": KeyCache([it - it.mean(0)])})
    assert "with the same outputs" in finding.message


@pytest.mark.parametrize(("size", "kinds"), [(1, 1000), (2, 3)], ids=["blocks", "categories"])
def test_ids_without_padding_are_left_whole(size, kinds):
    class Columns(nn.Linear):
        def forward(self, ids):
            work.takes(0.001)
            return super().forward(ids.float())

    model, ids = Columns(24, 1), torch.randint(kinds, (400, 24), generator=torch.manual_seed(0))
    with profiling(trials=True) as profile, torch.no_grad():
        for batch in DataLoader(ids, size):
            model(batch)
    assert "with the same outputs" in profile.findings[0].message


class Large(nn.Linear):
    """A call takes `fixed` to read the weights, and more for each row beyond `fits`."""

    def __init__(self, fixed=0.0, fits=1000):
        super().__init__(4, 4)
        self.fixed, self.fits, self.calls = fixed, fits, 0

    def forward(self, inputs):
        work.takes(self.fixed + len(inputs) * (0.003 if len(inputs) > self.fits else 0.001))
        return super().forward(inputs)


def profiled(model, size, samples=512):
    with profiling(trials=True) as profile, torch.no_grad():
        for inputs in DataLoader(torch.rand(samples, 4), size):
            model(inputs)
    return profile


@pytest.mark.parametrize(
    ("model", "size", "kind"),
    [(Large(0.02), 1, "small-batches"), (Large(fits=8), 64, "large-batches")],
)
def test_a_change_that_no_threshold_suggests_wins_what_is_stated(model, size, kind):
    before = profiled(model, size)
    (finding,) = before.findings
    after = profiled(model, eval(f"dict({finding.fix})")["batch_size"])
    assert (finding.kind, finding.option) == (kind, f"DataLoader.batch_size = {size}")
    assert finding.seconds == approx(before.wall - after.wall, rel=0.05)


@pytest.mark.parametrize("seconds", [0.01, 1, 5, 20])
def test_the_trials_keep_to_their_budget(seconds):
    record = record_of(profiled(Large(seconds), 2, samples=64))
    assert record.trials and record.trial_seconds <= 1.2 * TRIAL_SECONDS


@pytest.mark.parametrize("how", ["opens", "writes", "saves", "prints", "rows", "waits"])
def test_a_trial_writes_nothing(how, tmp_path, capsys):
    class Writes(Large):
        def forward(self, inputs):
            {
                "opens": lambda: (tmp_path / "a").write_text(str(inputs)),
                "writes": lambda: log.write("a call\n"),
                "saves": lambda: torch.save(inputs, tmp_path / "a"),
                "prints": lambda: print("a call", file=log),
                "rows": lambda: csv.writer(log).writerow("ab"),
                "waits": lambda: threading.Event().wait(0),
            }[how]()
            return super().forward(inputs)

    def written():
        return log.tell(), [it.read_bytes() for it in tmp_path.glob("a")]

    model = Writes(0.02)
    with open(tmp_path / "log", "w") as log:
        with profiling(trials=True) as profile, torch.no_grad():
            [model(it) for it in torch.rand(16, 1, 4)]
            before, _ = written(), capsys.readouterr()
        assert written() == before and capsys.readouterr().out == ""
    assert ("write to a file" in record_of(profile).trials[0].note) == (how != "prints")


def test_a_model_that_the_program_lets_go_of_is_held_only_if_it_is_small(monkeypatch):
    def notes():
        with profiling(trials=True) as profile, torch.no_grad():
            list(map(Large(0.02), torch.rand(16, 1, 4)))
            gc.collect()
        return [it.note for it in record_of(profile).trials]

    assert "the program had freed it" not in notes()
    monkeypatch.setattr(kept_calls, "_MOST_HELD", 0)
    assert notes() == ["the program had freed it"]


def test_a_change_that_raises_is_not_advised():
    class Derives(Large):
        def forward(self, inputs):
            output = super().forward(inputs)
            return output, torch.autograd.grad(output.sum(), self.weight, retain_graph=True)

    model = Derives()
    with profiling(trials=True) as profile:
        [model(it) for it in torch.rand(8, 32, 4)]
    assert "gradients" not in [it.kind for it in profile.findings]


@pytest.mark.parametrize("given", ["packed", "time first", "lengths"])
def test_sorting_is_measured_for_a_recurrent_model(given):
    class Recurrent(nn.GRU):
        def forward(self, steps, lengths=None):
            if lengths is not None:
                steps = pack_padded_sequence(steps, lengths, given != "time first", False)
            work.takes(len(steps.batch_sizes) * 4e-4)
            return super().forward(steps)[1][0]

    model = Recurrent(2, 3)
    with profiling(trials=True) as profile, torch.no_grad():
        for lengths in LENGTHS.split(8):
            steps = pad_sequence([torch.rand(it, 2) for it in lengths], given != "time first")
            packs = given == "packed"
            model(pack_padded_sequence(steps, lengths, True)) if packs else model(steps, lengths)
    (finding,) = (it for it in profile.findings if it.kind == "padding")
    assert finding.evidence["speedup"] == approx(120 / 28.125, rel=0.2)
    assert not finding.changes_score


@pytest.mark.parametrize(("gain", "first"), [(2, "starved"), (20, "precision")])
def test_of_like_gains_the_one_that_keeps_the_score_comes_first(gain, first, monkeypatch):
    monkeypatch.setattr(precision, "cpu_features", lambda: ("bf16",))
    model = Linear(16, 16)
    model.gain = gain
    with profiling(trials=True) as profile, torch.no_grad():
        for inputs in torch.rand(10, 4, 16):
            work.takes(0.012), model(inputs)
    assert profile.findings[0].kind == first and len(profile.findings) == 2


def test_arguments_that_are_lists_of_samples_go_with_their_rows():
    class Named(Large):
        def forward(self, inputs, names):
            return super().forward(inputs) * torch.tensor([len(it) for it in names])[:, None]

    model = Named(0.02)
    with profiling(trials=True) as profile, torch.no_grad():
        for at, inputs in enumerate(DataLoader(torch.rand(64, 4), 2)):
            model(inputs, names=["a" * at, "bb"])
    assert "with the same outputs" in profile.findings[0].message


def test_a_sample_may_have_several_rows():
    model = Large(fits=16)
    with profiling(trials=True) as profile, torch.no_grad():
        for pairs in DataLoader(torch.rand(256, 2, 4), 32):
            model(pairs.flatten(0, 1))
    assert [it.fix for it in profile.findings] == ["batch_size=8"]


def test_a_librarys_hook_keeps_nothing_from_a_trial(tmp_path):
    space, file = {"__name__": "library"}, tmp_path / "site-packages" / "library.py"
    exec(compile("seen = []\ndef hook(*_):\n    seen.append(1)", file, "exec"), space)
    model = nn.Sequential(Large(0.02)).eval()
    model.register_forward_hook(space["hook"])
    with profiling(trials=True) as profile, torch.no_grad():
        for batch in torch.rand(8, 2, 4):
            model(batch)
    assert len(space["seen"]) == 8 and record_of(profile).trials[0].speedup


@pytest.mark.parametrize("how", ["hook", "layer", "dtype"])
def test_a_model_that_is_changed_after_it_was_validated_is_left_alone(how):
    model, hooked = nn.Sequential(Large(0.02)), []
    with profiling(trials=True) as profile, torch.no_grad():
        list(map(model, torch.rand(16, 1, 4)))
        {
            "hook": lambda: model.register_forward_hook(lambda *_: hooked.append(1)),
            "layer": lambda: model.append(nn.ReLU()),
            "dtype": model.double,
        }[how]()
    assert [it.speedup for it in record_of(profile).trials] == [None] and not hooked


def test_other_batches_are_not_harmless_where_the_last_is_dropped():
    model = Large(0.02)
    with profiling(trials=True) as profile, torch.no_grad():
        [model(it) for it in DataLoader(torch.rand(100, 4), 2, drop_last=True)]
    assert profile.findings[0].changes_score and "drop_last=False" in profile.findings[0].message


@pytest.mark.parametrize("carries", [False, True])
def test_other_batches_are_not_advised_where_a_call_gets_the_last_ones_state(carries):
    class Stateful(Large):
        def forward(self, inputs, state):
            return super().forward(inputs) + state

    model, state = Stateful(0.001), torch.zeros(1, 4)
    with profiling(trials=True) as profile, torch.no_grad():
        for inputs in DataLoader(torch.rand(200, 4)):
            state = model(inputs, state).detach() * 0 if not carries else model(inputs, state)
    assert ("small-batches" in [it.kind for it in profile.findings]) != carries
