"""Everyday loops on a card, each with the first finding that it should get."""

import contextlib
import time

import torch
from common import report
from running import Skip, cuda_only, listed_in
from torch import nn
from torch.utils.data import DataLoader, Dataset

import evalkit

ALL = {}


def dense(device, width=4096):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(6))).to(device).eval()


def scored(model, loader, device):
    total = torch.zeros((), device=device)
    for inputs in loader:
        inputs = inputs.to(device)
        total += model(inputs).mean()
    return total.item()


def read_each_time(model, loader, device):
    return sum(model(inputs.to(device)).mean().item() for inputs in loader)


def profiled(folder, name, loop, warm=True):
    with torch.no_grad():
        if warm:
            loop()
        with evalkit.profiling(trials=True) as profile:
            loop()
    profile.save(folder / "logs" / f"{name}.json")
    print(profile)
    return profile


def judge(what, profile, wanted, never=()):
    kinds = [it.kind for it in profile.findings]
    is_right = (wanted is None or kinds[:1] == [wanted]) and not {*kinds} & {*never}
    report(f"The right first finding: {what}", int(is_right), "", least=1, detail=", ".join(kinds))
    assert is_right, kinds


@listed_in(ALL, card=["cuda:0", "cuda:1"])
def a_busy_card_with_blocking_copies(device, folder, card):
    cuda_only(device)
    if torch.device(card).index >= torch.cuda.device_count():
        raise Skip("It needs two cards.")
    model, loader = dense(card), DataLoader([torch.rand(64, 64, 4096)[..., :1]] * 60, None)
    model.insert(0, nn.Linear(1, 4096).to(card))
    profile = profiled(folder, "busy", lambda: scored(model, loader, card))
    judge(f"blocking copies to a busy {card}", profile, "precision", ("starved", "host-sync"))


@listed_in(ALL)
def an_idle_card_with_batches_of_one(device, folder):
    cuda_only(device)
    model, loader = dense(device, 256), DataLoader(torch.rand(4000, 256), 1)
    profile = profiled(folder, "idle", lambda: read_each_time(model, loader, device))
    judge("batches of one, with `.item()`", profile, "small-batches")


@listed_in(ALL, precision=["float32", "autocast"])
def a_large_model(device, folder, precision):
    cuda_only(device)
    model, is_short = dense(device), precision == "autocast"
    loader = DataLoader([torch.rand(4096, 4096, device=device)] * (400 if is_short else 60), None)

    def loop():
        with torch.autocast(device, torch.bfloat16) if is_short else contextlib.nullcontext():
            return read_each_time(model, loader, device)

    profile = profiled(folder, precision, loop)
    wanted, never = (None, ["precision", "slow-metric"]) if is_short else ("precision", [])
    judge(precision, profile, wanted, never)
    assert is_short or profile.findings[0].changes_score


class Slow(Dataset):
    def __len__(self):
        return 40 * 64

    def __getitem__(self, index):
        time.sleep(0.0005)
        return torch.ones(4096)


@listed_in(ALL)
def a_slow_loader(device, folder):
    cuda_only(device)
    model, loader = dense(device), DataLoader(Slow(), 64)
    profile = profiled(folder, "starved", lambda: scored(model, loader, device))
    judge("a slow loader", profile, "starved")


@listed_in(ALL)
def logits_kept_until_memory_runs_out(device, folder):
    cuda_only(device)
    model, kept = nn.Sequential(dense(device, 1024), nn.Linear(1024, 8192)).to(device).eval(), []
    torch.cuda.set_per_process_memory_fraction(4e9 / torch.cuda.mem_get_info()[1])
    with contextlib.suppress(torch.OutOfMemoryError), torch.no_grad():
        with evalkit.profiling() as profile:
            for inputs in DataLoader([torch.rand(2048, 1024)] * 200, None):
                kept.append(model(inputs.to(device)))
    print(profile)
    judge("logits kept until memory runs out", profile, "memory-growth")
    assert "kept" in str(profile.findings[0])


@listed_in(ALL)
def generation_token_by_token(device, folder):
    cuda_only(device)
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=4)).to(device).eval()
    loader, options = DataLoader(torch.randint(1000, (32, 16)), 4), {"max_new_tokens": 48}
    profile = profiled(
        folder, "generation", lambda: [model.generate(it.to(device), **options) for it in loader]
    )
    judge("generation", profile, "generation")


@listed_in(ALL)
def a_slow_first_call(device, folder):
    cuda_only(device)
    model = torch.compile(nn.Sequential(dense(device, 1024), nn.GELU(), nn.Softmax(1)).eval())
    loader = DataLoader([torch.rand(1024, 1024, device=device)] * 40, None)
    profile = profiled(folder, "first", lambda: read_each_time(model, loader, device), warm=False)
    judge("a slow first call", profile, "first-call")
