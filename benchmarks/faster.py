"""What `faster()` wins on unedited code, with the cost of its checks, and what it costs otherwise.

It needs the `corpus` extra. Each run is a new block, so nothing is carried from one to the next.

The weights are random and the inputs made up. The two ways alternate for 3 rounds, but ResNet runs
only once each way. A tuned row leaves out the time of `tune` itself. The checks weigh more in a
short run: on 960 sentences, BERT's gain is 1.7x.
"""

import copy
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from codebases import text
from common import Ratio, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.trials.agreement import FLOAT32, worst_difference
from evalkit.trials.comparison import scores_in


def both_ways(program, settings=None, rounds=3, part=None):
    """The gain in each round, and whether all outcomes agree. `part` gives the seconds to count."""
    gains, agree = [], True

    def timed():
        began, outcome = time.perf_counter(), program()
        return (part() if part else time.perf_counter() - began), scores_in("", outcome, (), set())

    def with_faster():
        began = time.perf_counter()
        with evalkit.faster(settings) as run:
            seconds, outcome = timed()
        print(run, file=sys.stderr)
        return (seconds if part else time.perf_counter() - began), outcome

    for turn in range(rounds):
        step = -1 if turn % 2 else 1
        plain, changed = [way() for way in (timed, with_faster)[::step]][::step]
        gains.append(plain[0] / changed[0])
        agree &= worst_difference(plain[1], changed[1], {None: FLOAT32}).allowed
    return gains, agree


@torch.no_grad()
def validate(model, loader, teacher=None):
    model.eval()
    loss = right = 0
    for inputs, labels in loader:
        logits = model(inputs)
        targets = labels if teacher is None else teacher(inputs).softmax(1)
        loss += nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        right += int((logits.argmax(1) == labels).sum())
    return {"loss": loss / len(loader.dataset), "right": right}


def images(count, side, batch_size):
    return DataLoader(
        TensorDataset(torch.rand(count, 3, side, side), torch.arange(count) % 10), batch_size
    )


def resnet():
    from torchvision.models import resnet18

    model, loader = resnet18(), images(2560, 224, 128)
    validate(model, images(8, 224, 8))
    return both_ways(lambda: validate(model, loader), rounds=1)


def teacher():
    from torchvision.models import resnet18, resnet50

    first, frozen, spent = resnet18(num_classes=10), resnet50(num_classes=10).eval(), []
    training, validation = images(16, 96, 16), images(128, 96, 16)

    def train():
        student, scores = copy.deepcopy(first), []
        optimiser, spent[:] = torch.optim.SGD(student.parameters(), 0.01), []
        for _ in range(5):
            student.train()
            for inputs, _ in training:
                with torch.no_grad():
                    targets = frozen(inputs).softmax(1)
                nn.functional.cross_entropy(student(inputs), targets).backward()
                optimiser.step(), optimiser.zero_grad()
            began = time.perf_counter()
            scores.append(validate(student, validation, frozen))
            spent.append(time.perf_counter() - began)
        bits = sum(int(it.detach().view(torch.int32).sum()) for it in student.parameters())
        return {"scores": scores, "weights": bits}

    train()
    return both_ways(train, part=lambda: sum(spent))


def tuned(function):
    found = evalkit.tune(function)
    print(found, file=sys.stderr)
    return (*both_ways(function, found.settings), repr(found.settings))


def tagging():
    return tuned(text.trainer_tagging(sentences=3200).run)


def batches_of_two():
    from skorch import NeuralNetClassifier

    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(1))
    inputs, labels = torch.rand(10_001, 20).numpy(), torch.randint(2, (10_001,)).numpy()
    net = NeuralNetClassifier(model, batch_size=2).initialize()
    return tuned(lambda: net.score(inputs, labels))


def nothing_helps():
    """Batches of 0.15 ms, where the hooks count, and of 12 ms, where watching does."""
    found = []
    for width, count in ((64, 4000), (2300, 100)):
        layers = [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.Linear(width, 10)]
        data = TensorDataset(torch.rand(64 * count, width), torch.arange(64 * count) % 10)
        size = 8 if width == 64 else 64
        data = TensorDataset(*(it[: size * count] for it in data.tensors))
        model, loader = nn.Sequential(*layers), DataLoader(data, size)
        validate(model, loader)
        found.append(both_ways(lambda: validate(model, loader), rounds=15))  # noqa: B023
    return found


def apart(function):
    """In a new process, as the allocator's state is part of what is measured."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seeded, function).result()


def seeded(function):
    random.seed(0), torch.manual_seed(0)
    return function()


def main():
    targets = {
        resnet: ("ResNet-18 on 2,560 images, at batch 128", 1.8),
        teacher: ("Validation beside a frozen ResNet-50, over 5 epochs", 1.5),
        tagging: ("BERT tags 3,200 sentences under Trainer, with `tune(validate)`", 2),
        batches_of_two: ("skorch at batch 2, with `tune(validate)`", 4),
    }
    agreed = []
    for function, (name, least) in targets.items():
        if function.__name__ in (sys.argv[1:] or [function.__name__]):
            gains, agree, *settings = apart(function)
            report(name, Ratio(gains), least=least, detail="".join(f"`{it}`" for it in settings))
            agreed.append(agree)
    if "nothing_helps" in (sys.argv[1:] or ["nothing_helps"]):
        for name, (gains, agree) in zip(("0.15 ms", "12 ms"), apart(nothing_helps), strict=True):
            report(f"Slow-down with batches of {name}", Ratio([1 / it for it in gains]), most=1.05)
            agreed.append(agree)
    report("Scores or weights that differ", agreed.count(False), "", most=0)


if __name__ == "__main__":
    main()
