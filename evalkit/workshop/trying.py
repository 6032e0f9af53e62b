"""Tries an exercise's answer on a small case, and says what it did.

A case has the same kinds of object as the lesson, so that whatever works there works here.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from evalkit.distributed.launcher import launch
from evalkit.evaluation.evaluate import evaluate
from evalkit.metrics import Classification, Mean
from evalkit.report.profile import Profile
from evalkit.timing.phases import timed
from evalkit.trials.profiling import profiling
from evalkit.validator.result import StepResult
from evalkit.workshop.syncing import syncs


class NotDone(Exception):
    """The answer still has the exercise's `...` where a value should be."""


def filled(value: Any) -> Any:
    if value is ...:
        raise NotDone
    return value


def plain(value: Any) -> Any:
    """Floats, text and lists of them, whether they came as tensors, arrays or any collection."""
    value = value.tolist() if hasattr(filled(value), "tolist") else value
    value = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [plain(it) for it in value]
    return value if isinstance(value, str | None) else float(value)


def _phases_around(profile: Profile, mark: str) -> list[str]:
    """The phases that got the time of the spans named `mark`."""
    spans = profile.spans().sort_values("depth")
    found = []
    for span in spans[spans.phase == mark].itertuples():
        around = spans[(spans.start <= span.start) & (spans.end >= span.end)]
        found.append([None, *around.phase[around.phase != mark]][-1] or "no phase")
    return found


def timed_step(step: Callable[..., Any]) -> dict[str, Any]:
    class Model(nn.Module):
        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            with timed.phase("the model"):
                return inputs + 1

    @timed.phase("the update")
    def update(output: torch.Tensor, target: torch.Tensor) -> None:
        got.append(plain([output, target]))

    got: list[Any] = []
    with profiling(auto=False) as profile:
        returned = step(Model(), update, torch.ones(1), torch.zeros(1))
    if not got:
        filled(returned)
    return {
        "the model ran in": _phases_around(profile, "the model"),
        "update ran in": _phases_around(profile, "the update"),
        "it got": "both" if got == [[[2.0], [0.0]]] else "other values than output and target",
    }


class _Marking(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with timed.phase("an operation"):
            return func(*args, **kwargs or {})


def decoded(decode: Callable[[Any], Any]) -> dict[str, Any]:
    scores = torch.tensor([[0.0, 1.0, 5.0], [4.0, 3.0, 2.0]])
    with profiling(auto=False) as profile, _Marking():
        labels = decode(scores)
    return {
        "labels": [int(it) for it in plain(labels)],
        "in a phase named decode": "decode" in _phases_around(profile, "an operation"),
    }


def scorers_built(build: Callable[[Callable[[], Any], list[str]], Any]) -> dict[str, Any]:
    def read() -> list[Any]:
        reads.append(1)
        return [[SimpleNamespace(form="o", tags={"UPOS": tag}) for tag in ("PRON", "DET")]]

    reads: list[int] = []
    built = filled(build(read, ["UPOS", "Case", "Number"]))
    scorers = list(built.values() if isinstance(built, Mapping) else built)
    if others := [it for it in scorers if not hasattr(it, "ambiguous")]:
        raise TypeError(f"{others[0]!r} is not a TaskScorer")
    ambiguous = {it.task: sum(it.ambiguous.values()) for it in scorers}
    return {"ambiguous words": ambiguous, "reads": len(reads)}


def merged(kind: Any) -> dict[str, Any]:
    def having(*errors: float) -> Any:
        metric = kind()
        for error in errors:
            metric.update(torch.tensor([error]), torch.zeros(1))
        return metric

    def merge(metric: Any, other: Any) -> Any:
        metric.merge(other)
        return plain(metric.compute())

    two, seven = having(2), having(7)
    return {
        "2 with 7": merge(having(2), seven),
        "7 with 2": merge(having(7), two),
        "7 with nothing": merge(having(7), having()),
        "the other is unchanged": plain([two.compute(), seven.compute()]) == [2, 7],
    }


def in_workers(metric: Any) -> Any:
    """The accuracy, from a metric that gives only that, or gives more."""
    nearest, target = torch.tensor([0, 1, 2, 2, 0]), torch.tensor([0, 1, 2, 1, 1])
    distances = (torch.arange(3) - nearest[:, None] - 0.1).abs()
    batches = [(distances[:3], target[:3]), (distances[3:], target[3:])]
    scores = evaluate(torch.clone, batches, {"it": metric}, strategy="thread").scores
    return next(
        (score for name, score in scores.items() if name.endswith(("it", "accuracy"))), None
    )


def counted(count: Callable[[Any, Any], Any]) -> dict[str, Any]:
    labels = torch.tensor([1, 1, 2, 0, 1, 1, 0]), torch.tensor([0, 1, 0, 0, 1, 1, 0])
    return {"value": np.squeeze(plain(count(*labels))).tolist(), "syncs": syncs(count, *labels)}


def loaded_ahead(wrap: Callable[[Any], Any]) -> dict[str, Any]:
    """Takes one item, and counts those that are loaded while it holds that one."""

    def source() -> Iterator[int]:
        for item, loaded in enumerate(events):
            loaded.set()
            yield item

    events = [threading.Event() for _ in range(40)]
    items = iter(filled(wrap(source())))
    first = next(items)
    ahead = "too few" if not events[4].wait(2) else "too many" if events[12].wait(0.3) else "enough"
    return {"loaded ahead": ahead, "all in order": [first, *items] == list(range(40))}


def drawn(score: Callable[[Any, Any, Any], Any]) -> dict[str, Any]:
    """Each image holds its own number, so the model sees which ones were drawn."""

    class Model(nn.Module):
        def forward(self, images: torch.Tensor) -> torch.Tensor:
            seen.extend(images[:, 0, 0, 0].int().tolist())
            return images.flatten(1)[:, :10]

    def draw() -> list[int]:
        seen.clear()
        images = torch.arange(400.0).view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
        loader = DataLoader(TensorDataset(images, torch.arange(400) % 10), 4)
        metrics = {"digits": Classification(10), "loss": Mean(nn.functional.cross_entropy)}
        returned = score(Model(), loader, metrics)
        if not seen:
            filled(returned)
        return sorted(seen)

    seen: list[int] = []
    first = draw()
    return {
        "a quarter": 70 <= len(first) <= 130,  # as when a coin is tossed for each sample
        "each once": len(set(first)) == len(first),
        "at random": len(set(np.diff(first))) > 2 and first[-1] - first[0] > 250,
        "the same again": first == draw(),
    }


def worst_cases(find: Callable[[Any], Any]) -> list[Any]:
    batch = torch.tensor([0.1, 2.0, 0.3, 5.0, 0.2, 1.0]), torch.zeros(6)
    result = evaluate(torch.clone, [batch], {"loss": Mean(torch.add)}, ids=lambda _: list("abcdef"))
    return sorted(plain(find(result)))


def shared_out(own: Callable[[Any], Any]) -> dict[str, Any]:
    def as_list(rank: Any) -> Any:
        return share if (share := own(rank)) is ... else list(share)

    def on(ranks: int) -> dict[str, Any]:
        shares = plain(launch(as_list, devices=["cpu"] * ranks))
        together = sorted(int(it) for share in shares for it in np.ravel(share))
        return {"together": together, "sizes": sorted(map(len, shares))}

    return {f"{ranks} ranks": on(ranks) for ranks in (2, 3)}


def padded(pad: Callable[[Any], Any]) -> Any:
    """An answer may treat a sentence as a tensor or as a list."""
    batches = [[5], [7, 8, 9], [3, 2]], [[4], [6]]
    try:
        return plain(pad([torch.tensor(ids) for ids in batch]) for batch in batches)
    except (TypeError, AttributeError, RuntimeError, ValueError) as with_tensors:
        try:
            return plain(map(pad, batches))
        except Exception:
            raise with_tensors from None


def batched(settings: Any) -> list[Any]:
    def lengths(samples: list[Any]) -> Any:
        return torch.tensor([len(it["input_ids"]) for it in samples]), torch.zeros(len(samples))

    def model(batch: torch.Tensor) -> torch.Tensor:
        seen.append(sorted(batch.tolist()))
        return batch

    seen: list[list[int]] = []
    ids = (torch.full([words], first) for words, first in ((2, 90), (9, 50), (3, 1), (8, 2)))
    data: Any = [{"input_ids": it, "labels": it} for it in ids]
    loader = DataLoader(data, 4, collate_fn=lengths)
    evaluate(model, loader, {"m": Mean(torch.add)}, settings=settings)
    return sorted(seen)


def restored(restore: Callable[[Any, list[Any]], Any]) -> str:
    """The model's one weight is the step that it is from."""

    def result_at(step: int, right: int) -> StepResult:
        batch = (torch.arange(10) < right).long(), torch.ones(10).long()
        scored = evaluate(torch.clone, [batch], {"tags": Classification(2)})
        weights: Any = SimpleNamespace(
            state_dict=lambda: {"weight": torch.full((1, 1), step + 0.0)}
        )
        return StepResult.of(scored, step, weights)

    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 40)
    returned = restore(model, [result_at(10, 6), result_at(20, 8), result_at(30, 7)])
    if (step := model.weight.item()) != 40:
        return f"the weights of step {step:g}"
    filled(returned)
    return "an unchanged model"
