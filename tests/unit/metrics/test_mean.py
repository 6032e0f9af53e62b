"""`Mean` gives what its function would give on all the data at once, or asks for `weight=`."""

import functools
import types

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from evalkit import InputError, evaluate
from evalkit.metrics import Apply, Mean, PerBatch, cases

WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5, 2.0])


def sentences(size, fill=-100, width=None):
    """Batches of (logits, labels), whose loss grows with their length."""
    random = torch.Generator().manual_seed(0)
    rows = []
    for length in torch.randint(2, 12, (23,), generator=random).sort().values.tolist():
        logits = length * torch.randn(length, 5, generator=random)
        rows.append((logits, torch.randint(1, 5, (length,), generator=random)))
    for start in range(0, len(rows), size):
        logits, labels = zip(*rows[start : start + size], strict=True)
        logits, labels = pad_sequence(logits, True), pad_sequence(labels, True, fill)
        more = width - labels.shape[1] if width else 0
        yield F.pad(logits, (0, 0, 0, more)), F.pad(labels, (0, more), value=fill)


def score(fn, batches, **options):
    """With the batches dealt out to two copies, as workers get them."""
    copies = Mean(fn, **options), Mean(fn, **options)
    for at, batch in enumerate(batches):
        copies[at % 2].update(*batch)
    copies[0].merge(copies[1])
    return copies[0].compute()


def each(o, t):
    return F.cross_entropy(o.mT, t, reduction="none")


def in_place(o, t):
    loss = F.cross_entropy(o.mT, t)
    loss *= 0.5
    loss += F.cross_entropy(o.mT, t, WEIGHTS)
    return loss


FOLLOWED = {
    "a lambda": lambda o, t: F.cross_entropy(o.mT, t),
    "flattened": lambda o, t: nn.CrossEntropyLoss()(o.flatten(0, 1), t.flatten()),
    "shifted": lambda o, t: F.cross_entropy(o[:, :-1].mT, t[:, 1:]),
    "class weights": lambda o, t: F.cross_entropy(o.mT, t, WEIGHTS, label_smoothing=0.1),
    "nll": lambda o, t: F.nll_loss(o.mT.log_softmax(1), t),
    "a number": lambda o, t: F.cross_entropy(o.mT, t).item(),
    "in bits": lambda o, t: F.cross_entropy(o.mT, t).mean() / np.log(2),
    "two losses": in_place,
    "selected": lambda o, t: F.mse_loss(o[t > 0][:, 0], t[t > 0].float()),
    "by hand": lambda o, t: (each(o, t) * (t != -100)).sum() / (t != -100).sum().clamp(min=1),
    "features": lambda o, t: (o.square() * (t > 0)[..., None]).sum() / ((t > 0).sum() * 5 + 1e-8),
    "summed": lambda o, t: F.cross_entropy(o.mT, t, reduction="sum") / t.ne(-100).sum().item(),
    "per sentence": lambda o, t: F.cross_entropy(o.mT, t, reduction="sum") / len(t),
    "error rate": lambda o, t: 1 - (o.argmax(-1) == t)[t != -100].float().mean(),
    "weighted l1": lambda o, t: F.l1_loss(o[..., 0], t.float(), weight=(t > 0).float()),
    "sentence accuracy": lambda o, t: ((o.argmax(-1) == t) | (t < 0)).all(1).float().mean(),
}


@pytest.mark.parametrize("width", [None, 12])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_mean_over_tokens_does_not_depend_on_the_batches(name, width):
    right = float(FOLLOWED[name](*next(sentences(23))))
    for size in (1, 2, 5, 23):
        assert score(FOLLOWED[name], sentences(size, width=width)) == approx(right, rel=1e-5)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "fn", [each, lambda o, t: each(o, t).flatten(), lambda o, t: each(o, t)[t >= 0]]
)
def test_a_value_for_each_token_leaves_the_ignored_ones_out(fn, size):
    assert score(fn, sentences(size)) == approx(score(FOLLOWED["a lambda"], sentences(23)))


def gaps(o, t):
    return (o[..., 0] - t).abs()


def hits(o, t):
    return (o.argmax(-1) == t) & (t != 0)


def over(values, mask):
    return (values * mask).sum() / mask.sum()


def divided_first(o, t):
    mask = (t != 0).float()
    mask /= mask.mean()
    return (gaps(o, t) * mask).nan_to_num().mean()


def up_to_the_longest(o, t):
    lengths = (t != 0).sum(1)
    mask = torch.arange(lengths.max())[None] < lengths[:, None]
    return over(gaps(o, t)[:, : lengths.max()], mask)


def filled_in(o, t):
    mask = torch.zeros(t.shape)
    for row, length in enumerate((t != 0).sum(1).tolist()):
        mask[row, :length] = 1
    return over(gaps(o, t), mask)


def row_by_row(o, t):
    total = count = 0
    for row, labels in zip(gaps(o, t), t, strict=True):
        total += (row * (labels != 0)).sum()
        count += (labels != 0).sum()
    return total / count


BY_HAND = {
    "up to the longest": up_to_the_longest,
    "filled in": filled_in,
    "row by row": row_by_row,
    "from NumPy": lambda o, t: over(gaps(o, t), torch.from_numpy(t.numpy() != 0)),
    "two slices": lambda o, t: over(gaps(o, t)[:, 1:], t[:, 1:] != t[:, :-1]),
    "by column": lambda o, t: (gaps(o, t) * (t > 0)).sum() / (t > 0).sum(0).sum(),
    "and finite": lambda o, t: over(gaps(o, t), (t > 0) * o[..., 0].isfinite()),
    "put back in rows": lambda o, t: o[(t > 0)[..., None].expand_as(o)].view(-1, 5).abs().mean(),
    "class weights": lambda o, t: over(each(o, t), WEIGHTS[t]),
    "signs": lambda o, t: over(each(o, t), t.sign()),
    "a product": lambda o, t: gaps(o, t)[(t > 0) * (t < 9)].mean(),
    "neither": lambda o, t: over(gaps(o, t), ~((t == 0) | (t > 9))),
    "where": lambda o, t: over(gaps(o, t), torch.where(t**2 > 0, 1.0, 0.0)),
    "indices": lambda o, t: gaps(o, t)[torch.where(t > 0)].mean(),
    "in two steps": lambda o, t: (gaps(o, t) * (t > 0)).sum() / (t > 0).sum(1).data.sum(),
    "all but padding": lambda o, t: hits(o, t).sum() / (t.numel() - (t == 0).sum()),
    "in Python": lambda o, t: 100 * hits(o, t).sum().item() / max(1, (t != 0).sum().item()),
    "a length": lambda o, t: hits(o, t).sum() / len(t[t != 0]),
    "two means": lambda o, t: (gaps(o, t) * (t > 0)).mean() / (t > 0).float().mean(),
    "divided first": divided_first,
    "nan": lambda o, t: gaps(o, t.float().masked_fill(t == 0, torch.nan)).nanmean(),
    "a learned scale": lambda o, t: F.cross_entropy(o.mT, t, ignore_index=0) / WEIGHTS.exp()[0],
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_mask_counts_however_it_is_made(name):
    right = float(BY_HAND[name](*next(sentences(23, 0, 12))))
    for size in (1, 2, 5):
        assert score(BY_HAND[name], sentences(size, 0, 12)) == approx(right, rel=1e-5)


def test_cases_get_each_samples_own_mean():
    with cases.collected() as given:
        Mean(each).update(*next(sentences(23)))
    right = [F.cross_entropy(o.mT, t).item() for o, t in sentences(1)]
    assert given[0][1].columns[""].tolist() == approx(right, rel=1e-5)


def test_another_ignore_index_and_a_batch_that_is_wholly_ignored():
    def loss(o, t):
        return F.cross_entropy(o.mT, t, ignore_index=0)

    batches = [*sentences(4, fill=0), (torch.ones(2, 3, 5), torch.zeros(2, 3).long())]
    assert score(loss, batches) == approx(loss(*next(sentences(23, fill=0))).item())


@pytest.mark.parametrize("width", [None, 12])
@pytest.mark.parametrize("size", [1, 4])
def test_a_loss_that_the_model_worked_out_asks_for_its_weight(size, width):
    batches = [({"loss": F.cross_entropy(o.mT, t)}, t) for o, t in sentences(size, width=width)]
    with pytest.raises(InputError, match="Pass weight="):
        score(lambda o, _: o["loss"], batches)
    got = score(lambda o, _: o["loss"], batches, weight=lambda _, t: (t != -100).sum())
    assert got == approx(score(FOLLOWED["a lambda"], sentences(23)))


@pytest.mark.parametrize(
    ("fn", "width", "reason"),
    [
        (lambda o, t: F.cross_entropy(o.mT, t, ignore_index=0).exp(), 12, "Pass weight="),
        (
            lambda o, t: sum(map(nn.CrossEntropyLoss(ignore_index=0), o, t)) / len(t),
            12,
            "Pass weight=",
        ),
        (lambda o, t: F.cross_entropy(o.mT, t), None, "mask the padding"),
        (lambda o, t: F.mse_loss(o[..., 0], t.float()), None, "mask the padding"),
        (lambda o, t: (o.argmax(-1) == t).float(), None, "mask the padding"),
        (lambda o, t: F.cross_entropy(o.mT, t, reduction="sum"), 12, "summed loss"),
        (lambda o, t: each(o, t).sum() - 0.5 * o.square().sum(), 12, "summed loss"),
    ],
)
def test_what_would_depend_on_the_batch_size_is_refused(fn, width, reason):
    for batches in (list(sentences(4, 0, width)), list(sentences(4, 0, width))[:-1]):
        with pytest.raises(InputError, match=reason):
            score(fn, batches)


def pairs(o, t):
    return o.flatten(1) @ t.flatten(1).T


@pytest.mark.parametrize(
    "fn",
    [
        F.mse_loss,
        lambda o, t: F.cross_entropy(o, t.argmax(1)),
        lambda o, t: F.cross_entropy(o, t.softmax(1)),
        lambda o, t: F.cross_entropy(pairs(o, t), torch.arange(len(o))),
        lambda o, t: F.binary_cross_entropy_with_logits(pairs(o, t), torch.eye(len(o))),
        lambda o, t: pairs(o, t)[~torch.eye(len(o), dtype=torch.bool)].mean(),
        lambda o, t: F.mse_loss(o.mean(0), t.mean(0)),
        lambda o, t: F.mse_loss(o, t).sqrt(),
        lambda o, t: torch.stack([F.l1_loss(o, t), F.mse_loss(o, t)]).mean(),
        lambda o, t: 2 * (o * t).sum() / (o.sum() + t.sum()),
        lambda o, t: ((o > 0.5) & (t > 0.5)).sum() / ((o > 0.5) | (t > 0.5)).sum(),
        lambda o, t: 2 * (o * t).sum().item() / (o.sum().item() + t.sum().item()),
        lambda o, t: over((o * t).sum((0, 2)), 1 / t.sum((0, 2))),
        lambda o, t: over(pairs(o, t), t[:, 0, :1] - t[:, 0, 0] > 0),
        lambda o, t: over(pairs(o, t), pairs(t, t) > 4),
        lambda o, t: (o * t).sum((0, 2)).square().mean(),
        lambda o, t: sum(map(F.cross_entropy, o.mT, t.argmax(1))) / len(o),
        lambda o, t: torch.vmap(F.mse_loss)(o, t).mean(),
        lambda o, t: np.abs(o.numpy() - t.numpy()).max(),
    ],
)
def test_where_samples_are_alike_a_batch_counts_by_its_samples(fn):
    data = torch.rand(2, 11, 3, 6, generator=torch.Generator().manual_seed(0))
    batches = list(zip(data[0].split(4), data[1].split(4), strict=True))
    right = sum(float(fn(*it)) * len(it[0]) for it in batches) / 11
    assert score(fn, batches) == approx(right, rel=1e-5)


def test_a_sum_of_a_weighted_loss_and_one_over_samples():
    from monai.losses import DiceCELoss

    random = torch.Generator().manual_seed(0)
    logits = torch.randn(7, 5, 4, 4, generator=random)
    labels = torch.randint(5, (7, 1, 4, 4), generator=random)
    loss = DiceCELoss(to_onehot_y=True, softmax=True, weight=WEIGHTS)
    batches = zip(logits.split(3), labels.split(3), strict=True)
    assert score(loss, batches) == approx(loss(logits, labels).item(), rel=1e-5)


def test_workers_and_shrinking_give_the_same_mean(background, monkeypatch):
    monkeypatch.setattr("evalkit.pool.core.LARGE", 1)
    metrics = {"loss": Mean(lambda o, t: F.cross_entropy(o.mT, t), shrink=True)}
    got = evaluate(torch.clone, list(sentences(4)), metrics, strategy=background, workers=2)
    assert got.metrics["loss"] == approx(score(FOLLOWED["a lambda"], sentences(23)))


def test_following_a_loss_reads_no_value_of_a_device():
    logits, labels = (it.to("meta") for it in next(sentences(4)))
    for fn in (each, FOLLOWED["by hand"], FOLLOWED["shifted"], lambda o, _: o.max()):
        metric = Mean(fn)
        for _ in range(2):
            assert metric.update(logits, labels).is_meta


@functools.cache
def pixels(dtype):
    random = torch.Generator().manual_seed(0)
    target = torch.randint(5, (2, 256, 256), generator=random)
    logits = 2 * torch.randn(2, 5, 256, 256, generator=random)
    return (logits + 6 * F.one_hot(target).movedim(-1, 1)).to(dtype), target


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        Mean,
        lambda fn: Mean(fn, weight=lambda _, target: target.numel()),
        lambda fn: PerBatch(fn, max),
        lambda fn: PerBatch(lambda *batch: batch, lambda batches: fn(*batches[0])),
        lambda fn: Apply(fn, PerBatch(float, max)),
    ],
)
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda it: it, lambda it: it),
        (lambda it: {"out": (it,)}, lambda it: it["out"][0]),
        (lambda it: types.SimpleNamespace(logits=it), lambda it: it.logits),
    ],
)
@pytest.mark.parametrize("weights", [torch.float32, None])
def test_16_bit_inputs_are_scored_in_float32(dtype, build, wrap, unwrap, weights):
    logits, target = pixels(dtype)
    loss = nn.CrossEntropyLoss(WEIGHTS).to(weights or dtype)
    metric = build(lambda o, t: loss(unwrap(o), t))
    metric.update(wrap(logits), target)
    right = F.cross_entropy(logits.float(), target, loss.weight.float())
    assert float(metric.compute()) == approx(right.item(), rel=1e-6)


def test_widening_copies_no_slice_and_keeps_writes():
    def marked(o):
        o[0] = o[1] + 1
        o[1].add_(o[2] * 2)
        return o[:2]

    (metric := Apply(marked, PerBatch(lambda it: it))).update(given := torch.ones(3).half())
    assert metric.compute()[0].data_ptr() == given.data_ptr() and given.tolist() == [2, 3, 1]


def test_the_advice_for_a_root_gives_the_root_of_all_the_data():
    def squares(o, t):
        return over(gaps(o, t) ** 2, t != 0)

    with pytest.raises(InputError, match="take it of the score"):
        score(lambda o, t: squares(o, t).sqrt(), sentences(5, 0, 12))
    right = squares(*next(sentences(23, 0, 12))).sqrt().item()
    assert score(squares, sentences(5, 0, 12)) ** 0.5 == approx(right, rel=1e-5)
