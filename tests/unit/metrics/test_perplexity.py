import math

import pytest
import torch
import torchmetrics
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

import evalkit
from evalkit import InputError
from evalkit.metrics import Perplexity


def batches(vocabulary=30, count=12, dtype=torch.float32):
    chance = torch.Generator().manual_seed(0)
    for length in torch.randint(2, 14, (count,), generator=chance).tolist():
        labels = torch.randint(vocabulary, (4, length), generator=chance)
        labels[torch.arange(length) > torch.randint(length, (4, 1), generator=chance)] = -100
        yield (3 * torch.randn(4, length, vocabulary, generator=chance)).to(dtype), labels


def by_a_loop(data, shift):
    losses = [
        -logits[row, at - shift].double().log_softmax(0)[label].item()
        for logits, labels in data
        for row, own in enumerate(labels.tolist())
        for at, label in enumerate(own)
        if at >= shift and label != -100
    ]
    return math.exp(math.fsum(losses) / len(losses))


def scored(data, metric=None, **options):
    return evalkit.evaluate(torch.nn.Identity(), data, {"ppl": metric or Perplexity()}, **options)


@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("vocabulary", [30, 50_000])
def test_it_is_that_of_a_float64_loop(shift, dtype, vocabulary):
    data = list(batches(vocabulary, 3, dtype))
    result = scored(data, Perplexity(shift=shift), strategy="thread")
    assert result.scores["ppl"] == approx(by_a_loop(data, shift), rel=1e-6) and result.samples == 12


def test_it_is_that_of_torchmetrics():
    theirs = torchmetrics.text.Perplexity(ignore_index=-100)
    for logits, labels in batches():
        theirs.update(logits[:, :-1], labels[:, 1:])
    assert scored(list(batches())).scores["ppl"] == approx(theirs.compute().item(), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"strategy": "thread"}, {"intervals": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_near_the_size_of_the_logits_is_made(options, dtype, monkeypatch):
    logits, sizes = torch.zeros(2, 100, 20_000, dtype=dtype), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if (
                torch.is_tensor(made)
                and not made._is_view()
                and made.data_ptr() != logits.data_ptr()
            ):
                sizes.append(made.numel())
            return made

    with Watch():
        result = scored([(logits, torch.ones(2, 100, dtype=torch.long))], **options)
    assert result.scores["ppl"] == approx(20_000) and 0 < max(sizes) < logits.numel() / 6


def test_it_takes_hugging_faces_outputs_flat_tokens_and_masked_words():
    logits, labels = next(batches())
    logits[..., 0], labels = -math.inf, labels.where(labels != 0, 1)
    right = by_a_loop([(logits, labels)], False)
    for output, target in (
        ({"logits": logits}, {"labels": labels}),
        (logits.flatten(0, 1), labels.flatten()),
    ):
        (metric := Perplexity(shift=False)).update(output, target)
        assert metric.compute() == approx(right)
    assert math.isnan(Perplexity().compute())


def test_each_case_has_its_own_and_two_results_pair_by_them():
    data = [(*it, torch.arange(4) + 4 * at) for at, it in enumerate(batches(count=20))]
    options = {"truth": lambda it: it[1], "ids": lambda it: it[2]}
    sharp = scored(data, **options, intervals=True)
    flat = scored([(it[0] / 2, *it[1:]) for it in data], **options)
    longest = int((data[0][1] != -100).sum(1).argmax())
    own = by_a_loop([(data[0][0][[longest]], data[0][1][[longest]])], True)
    assert sharp.cases.ppl[longest] == approx(own, rel=1e-5)
    assert sharp.intervals["ppl"][0] < sharp.scores["ppl"] < sharp.intervals["ppl"][1]
    assert "this result is better" in flat.versus(sharp).verdict


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logits, labels: (logits.mT, labels), "pass logits.mT"),
        (lambda logits, labels: (logits.flatten(0, 1), labels.flatten()), "need shift=False"),
        (lambda logits, labels: (logits, labels.clamp(min=-1)), "as ignore_index="),
        (lambda logits, labels: (logits.argmax(2), labels), "needs logits"),
    ],
)
def test_what_it_cannot_read_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        scored([change(*it) for it in batches()])
