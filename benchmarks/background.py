"""`BackgroundValidator`, with one core for training and one for validation.

The peer is `torch.save` to memory, and a second process that keeps its model and its data. The long
run finds both warm. The short ones count the start of the process, and evalkit's import.
"""

import compileall
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from common import Seconds, listed, python, race, report
from short_run import WAYS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.metrics import Mean
from evalkit.workers.starting import _MALLOC

METRICS = {"loss": Mean(nn.functional.cross_entropy)}
STEPS, EVERY = 60, 6


def network(width=2048, depth=6):
    torch.manual_seed(0)
    return nn.Sequential(*(it for _ in range(depth) for it in (nn.Linear(width, width), nn.ReLU())))


def loader(batches):
    return DataLoader(TensorDataset(torch.rand(64 * batches, 2048), torch.arange(64 * batches)), 64)


def start_peer(batches):
    """The peer's worker also keeps its model and its data."""
    global JOB
    torch.set_num_threads(1)
    JOB = network().eval(), loader(batches)


@torch.no_grad()
def validate_file(path):
    model, batches = JOB
    model.load_state_dict(torch.load(path, mmap=True))
    return statistics.mean(nn.functional.cross_entropy(model(x), y).item() for x, y in batches)


def training_run():
    """A network of 100 MB. The validation set is sized to be 40% of the serial run."""
    model, pauses = network(), {"evalkit": [], "torch.save": []}
    optimiser, (inputs, targets) = torch.optim.SGD(model.parameters(), 1e-3), next(iter(loader(1)))

    def train(validate=abs, finish=list, steps=STEPS):
        for step in range(1, steps + 1):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimiser.step()
            if step % EVERY == 0:
                validate(step)
        finish()

    def evaluating(batches):
        return lambda *_: evalkit.evaluate(model, batches, METRICS)

    sizing = race({"train": lambda: train(steps=EVERY), "validate": evaluating(loader(10))}, 3)
    batches = loader(round(10 * sizing["train"] * (2 / 3) / sizing["validate"]))
    context, futures = multiprocessing.get_context("spawn"), []
    with (
        evalkit.BackgroundValidator(model, batches, METRICS) as validator,
        ProcessPoolExecutor(1, context, start_peer, (len(batches),)) as pool,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):

        def ours(step):
            began = time.perf_counter()
            validator.submit(step)
            pauses["evalkit"].append(time.perf_counter() - began)
            validator.finished()

        def theirs(step):
            began = time.perf_counter()
            while futures:
                futures.pop().result()
            torch.save(model.state_dict(), path := Path(folder, "weights.pt"))
            futures.append(pool.submit(validate_file, path))
            pauses["torch.save"].append(time.perf_counter() - began)

        times = race(
            {
                "alone": train,
                "one pass": evaluating(batches),
                "serial": lambda: train(evaluating(batches)),
                "evalkit": lambda: train(ours, validator.wait),
                "torch.save": lambda: train(theirs, lambda: futures.pop().result()),
            },
            repeats=5,
        )
    share, floor = 1 - times["alone"] / times["serial"], times["alone"] + times["one pass"]
    what = f"Training with {share:.0%} validation, to training and one pass"
    report(what, times["evalkit"] / floor, most=1.1, detail=listed(times))
    report(
        "Ahead of torch.save and a pool, in total", times["torch.save"] / times["evalkit"], least=1
    )
    pause = {name: statistics.median(each) for name, each in pauses.items()}
    ahead = pause["torch.save"] / pause["evalkit"]
    report("Ahead of torch.save and a pool, in pause", ahead, least=1, detail=listed(pause))


def short_run(images, name):
    """Every way gets the allocator's settings of evalkit's processes, which spare page faults."""
    compileall.compile_dir(Path(evalkit.__file__).parent, quiet=1)  # as pip does
    script = Path(__file__).parent / "short_run.py"
    runs, scores, shuffler = {way: [] for way in WAYS}, {}, random.Random(0)
    for _ in range(5):
        for way in shuffler.sample(list(WAYS), len(WAYS)):
            took, scores[way] = json.loads(python(script, way, images, env=os.environ | _MALLOC))
            runs[way].append(took)
    torch.testing.assert_close(scores["evalkit"], scores["in place"])
    times = {way: Seconds(each) for way, each in runs.items()}
    for peer in ("in place", "torch.save"):
        detail = listed(times) if peer == "in place" else ""
        report(f"{name}: ahead of {peer}", times[peer] / times["evalkit"], least=1, detail=detail)


def pause(frozen):
    model = network(5000, 4)
    model[:-2].requires_grad_(not frozen)
    model[-2].weight.requires_grad_(not frozen)
    with evalkit.BackgroundValidator(
        model, [(torch.ones(1, 5000), 0)], {"m": Mean(lambda x, _: x.sum(1))}
    ) as validator:
        times = {"submit": [], "clone": []}
        ways = {
            "submit": lambda: validator.submit(0),
            "clone": lambda: [it.clone() for it in model.state_dict().values()],
        }
        for name, way in list(ways.items()) * 8:
            began = time.perf_counter()
            copies = way()
            times[name].append(time.perf_counter() - began)
            del copies
            validator.wait()
    first, times = (
        times["submit"][0],
        {name: statistics.median(it[1:]) for name, it in times.items()},
    )
    what = "Pause for 400 MB" + ", nearly all frozen" * frozen + ", to one clone"
    detail = listed({**times, "first submit": first})
    report(what, times["submit"] / times["clone"], most=1.3, detail=detail)


def flatness():
    model, owner, readings = network(1024, 4), psutil.Process(), {}
    batches = [(torch.ones(1, 1024), torch.zeros(1).long())]
    with evalkit.BackgroundValidator(model, batches, METRICS) as validator:
        for step in range(301):
            validator.submit(step)
            validator.finished()
            if step in (30, 300):
                validator.wait()
                both = [owner, *owner.children(recursive=True)]
                readings[step] = [
                    sum(it.memory_info().rss for it in both),
                    sum(it.num_fds() for it in both),
                ]
    memory, descriptors = (after - before for before, after in zip(*readings.values(), strict=True))
    report("Growth from submission 30 to 300, of a 17 MB model", memory / 1e6, " MB", most=17)
    report("Descriptors gained meanwhile", descriptors, "", most=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    training_run()
    short_run(160, "A short U-Net run")
    short_run(320, "A short U-Net run that is mostly validation")
    pause(frozen=False)
    pause(frozen=True)
    flatness()
