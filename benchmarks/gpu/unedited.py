"""`faster()` on a card: that scores and training stay the same, and what it wins."""

import contextlib
import functools
import time

import torch
from common import report
from running import cuda_only, listed_in
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import evalkit
from evalkit.changes.catalog import compile as compiling
from evalkit.trials.agreement import FLOAT32, worst_difference
from evalkit.trials.faster import early_copies, ledger

ALL = {}


def used(run):
    table = run.table
    return list(table.change[(table.status == "kept") & (table.calls > 0)])


def both_ways(program, settings=None):
    """The two outcomes, the gain, and the run."""
    found = []
    for block in (contextlib.nullcontext(), evalkit.faster(settings)):
        torch.manual_seed(0)
        began = time.perf_counter()
        with block as run:
            outcome = program()
        found += [outcome, time.perf_counter() - began]
    print(run)
    return found[0], found[2], found[1] / found[3], run


def raced(what, program, settings=None, within=FLOAT32):
    plain, changed, gain, run = both_ways(program, settings)
    assert (difference := worst_difference(plain, changed, {None: within})).allowed, difference
    report(f"`faster()`: {what}", gain, detail=", ".join(used(run)) or "no change")
    return run


def pictures(batches, **options):
    some = TensorDataset(torch.rand(256, 3, 224, 224), torch.arange(256))
    return DataLoader(ConcatDataset([some] * (batches // 2)), 128, **options)


@torch.no_grad()
def validate(model, loader, device, reads=True):
    model.eval()
    losses = []
    for inputs, labels in loader:
        inputs, labels = inputs.to(device), labels.to(device)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        losses.append(loss.item() if reads else loss)
    return float(sum(losses))


def resnet(device):
    from torchvision.models import resnet50

    validate(model := resnet50().to(device), pictures(2), device)
    return model


@listed_in(ALL, loader=["8 workers", "no workers", "pinned"])
def faster_on_a_resnet(device, folder, loader):
    cuda_only(device)
    workers, is_pinned = (0 if loader == "no workers" else 8), loader == "pinned"
    batches = pictures(200, num_workers=workers, pin_memory=is_pinned)
    program = functools.partial(validate, resnet(device), batches, device, reads=bool(workers))
    raced(f"ResNet-50 on 200 batches of 128, {loader}", program, within=0)


@listed_in(ALL)
def faster_on_padded_sentences(device, folder):
    cuda_only(device)
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    model = BertForSequenceClassification(BertConfig()).to(device).eval()
    mask = torch.arange(256) < 16 + 240 * torch.rand(64 * 100, 1) ** 3
    loader = DataLoader(TensorDataset(torch.randint(1000, mask.shape), mask.long()), 64)

    @torch.no_grad()
    def evaluate(batches=loader):
        logits = (model(*(it.to(device) for it in batch)).logits for batch in batches)
        return sum(it.softmax(1)[:, 0].sum().item() for it in logits)

    evaluate([next(iter(loader))])
    raced("BERT on 100 padded batches of 64", evaluate)


@listed_in(ALL)
def faster_beside_a_frozen_teacher(device, folder):
    cuda_only(device)
    from torchvision.models import resnet18, resnet101

    torch.backends.cudnn.deterministic = True
    teacher, images = resnet101().to(device).eval(), torch.rand(20, 256, 3, 224, 224, device=device)

    @torch.no_grad()
    def evaluate(student):
        return sum(student.eval()(it).dist(teacher(it)).item() for it in images)

    def train(epochs=5):
        student, scores = resnet18().to(device), []
        optimiser = torch.optim.SGD(student.parameters(), 1e-3)
        for _ in range(epochs):
            student.train()(images[0][:32]).logsumexp(1).mean().backward()
            optimiser.step(), optimiser.zero_grad()
            scores.append(evaluate(student))
        return scores, [int(it.detach().view(torch.int32).sum()) for it in student.parameters()]

    train(1)
    raced("5 epochs beside a frozen ResNet-101", train)


@listed_in(ALL)
def early_copies_give_what_the_loop_has_written(device, folder):
    cuda_only(device)
    early_copies.Copier.is_early = True
    model = nn.Conv2d(3, 3, 1).to(device)
    data = TensorDataset(torch.rand(320, 3, 128, 128))

    @torch.no_grad()
    def evaluate(loader):
        sums = []
        for step, (inputs,) in enumerate(loader):
            inputs.numpy()[step % 16] += 1
            moved = inputs.cuda() if step % 2 else inputs.to(device, non_blocking=step % 4 == 0)
            if not loader.pin_memory:
                inputs.zero_()
            torch.cuda._sleep(20_000_000)  # its memory must not be reused while this is queued
            sums.append(model(moved).double().sum())
        return torch.stack(sums).tolist()

    for options in ({}, {"num_workers": 2}, {"pin_memory": True}):
        plain, changed, _, run = both_ways(
            functools.partial(evaluate, DataLoader(data, 16, **options))
        )
        assert plain == changed and run.table.calls.sum() > 10
        assert "to" not in vars(torch.Tensor)


@listed_in(ALL)
def faster_compiles_where_that_wins(device, folder):
    cuda_only(device)
    compiling._REPAYS, ledger._RISKED = 0, 100
    layers = [it for _ in range(8) for it in (nn.LayerNorm(64), nn.GELU(), nn.Softplus())]
    model, batch = nn.Sequential(*layers).to(device).eval(), torch.rand(2**22, 64, device=device)

    @torch.no_grad()
    def evaluate():
        return sum(model(batch + it.item()).mean().item() for it in DataLoader(torch.rand(40)))

    plain, changed, _, run = both_ways(evaluate)
    assert worst_difference(plain, changed, {None: FLOAT32}).allowed
    assert used(run) == ["compile"] and "forward" not in vars(model)


@listed_in(ALL)
def faster_rescues_a_call_that_runs_out_of_memory(device, folder):
    cuda_only(device)
    model = nn.Sequential(nn.Linear(8, 2**16), nn.ReLU(), nn.Linear(2**16, 2)).to(device).eval()
    batches = torch.rand(3, 4096, 8, device=device)
    with torch.no_grad():
        expected = [model(it) for it in batches]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
        with evalkit.faster() as run:
            found = [model(it) for it in DataLoader(batches, None)]
    print(run)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
