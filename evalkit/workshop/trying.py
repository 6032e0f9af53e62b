"""Tries an exercise's answer on a small case, and says what it did."""

import threading
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from evalkit.evaluation.evaluate import evaluate
from evalkit.metrics import Apply, Mean
from evalkit.report.profile import Profile
from evalkit.trials.profiling import profiling


def calls(profile: Profile, *phases: str) -> dict[str, int]:
    counted = profile.spans().query("source == 'explicit' and name == ''").phase.value_counts()
    return {phase: int(counted.get(phase, 0)) for phase in phases}


def decoded(decode: Callable[[Any], Any]) -> dict[str, Any]:
    with profiling(auto=False) as profile:
        labels = decode(torch.eye(3))
    return {"labels": labels.tolist(), **calls(profile, "decode")}


def merged(kind: Any) -> dict[str, float]:
    first, second = kind(), kind()
    first.update(torch.tensor([1.0, 2.0]), torch.zeros(2))
    second.update(torch.tensor([7.0]), torch.zeros(1))
    first.merge(second)
    both, other = first.compute(), second.compute()
    second.merge(kind())
    found = {"merged": both, "other": other, "with an empty one": second.compute()}
    second.merge(first)
    return {**found, "with itself": second.compute()}


def in_workers(metric: Any) -> dict[str, Any]:
    batch = torch.tensor([[3.0, 1.0], [5.0, 4.0], [0.0, 2.0], [1.0, 0.0]]), torch.zeros(4).long()
    result = evaluate(torch.clone, [batch], {"m": metric}, strategy="thread")
    return {"accuracy": result.metrics["m"]["accuracy"], "uses Apply": isinstance(metric, Apply)}


def scorers_built(build: Callable[[Callable[[], Any], list[str]], Any]) -> dict[str, Any]:
    def read() -> list[Any]:
        reads.append(1)
        return [[SimpleNamespace(form="o", tags={"UPOS": tag}) for tag in ("PRON", "DET")]]

    reads: list[int] = []
    built = build(read, ["UPOS", "Case", "Number"])
    scorers = list(built.values() if isinstance(built, Mapping) else built)
    if others := [it for it in scorers if not hasattr(it, "ambiguous")]:
        raise TypeError(f"{others[0]!r} is not a TaskScorer")
    ambiguous = {it.task: sum(it.ambiguous.values()) for it in scorers}
    return {"ambiguous words": ambiguous, "reads": len(reads)}


def loaded_ahead(wrap: Callable[[Any], Any]) -> dict[str, Any]:
    """Takes one item, and counts those that are loaded while it holds that one."""

    def source() -> Iterator[int]:
        for item, loaded in enumerate(events):
            loaded.set()
            yield item

    events = [threading.Event() for _ in range(40)]
    items = iter(wrap(source()))
    first = next(items)
    if events[4].wait(2):
        events[-1].wait(0.3)
    ahead = sum(event.is_set() for event in events[1:])
    in_order = [first, *items] == list(range(40))
    # A full queue of 4 has a fifth item waiting to get in.
    return {"ahead": 4 if ahead == 5 else ahead, "all in order": in_order}


def padded(collate: Callable[[Any], Any]) -> list[Any]:
    batches = ([[7, 8, 9], [5]], [[4], [6]])
    return [collate([torch.tensor(ids) for ids in batch]).tolist() for batch in batches]


def batched(settings: Any) -> list[Any]:
    def pad(samples: list[Any]) -> Any:
        seen.append([len(sample["input_ids"]) for sample in samples])
        return torch.zeros(len(samples)), torch.zeros(len(samples))

    seen: list[list[int]] = []
    data: Any = [{"input_ids": torch.ones(n), "labels": torch.ones(n)} for n in (2, 9, 3, 8)]
    loader = DataLoader(data, 4, collate_fn=pad)
    evaluate(torch.clone, loader, {"m": Mean(torch.add)}, settings=settings)
    return sorted(map(sorted, seen))


def restored(restore: Callable[[Any, list[Any]], Any]) -> float:
    """The model's one weight is the step that it is from."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 40)
    results = [
        SimpleNamespace(
            step=step,
            metrics={"tags": {"accuracy": accuracy}},
            weights={"weight": torch.full((1, 1), float(step))},
        )
        for step, accuracy in ((10, 0.6), (20, 0.8), (30, 0.7))
    ]
    restore(model, results)
    return model.weight.item()


def drawn(score: Callable[[Any, Any, Any], Any]) -> dict[str, Any]:
    def draw() -> list[int]:
        def model(numbers: torch.Tensor) -> torch.Tensor:
            seen.extend(numbers.int().tolist())
            return numbers

        seen: list[int] = []
        numbers: Any = [(float(number), 0.0) for number in range(400)]
        score(model, DataLoader(numbers, 10), {"m": Mean(torch.add)})
        return sorted(seen)

    first = draw()
    spread_out = max(first, default=0) - min(first, default=0) > 200
    return {"samples": len(first), "from all over": spread_out, "same again": first == draw()}


def worst_cases(find: Callable[[Any], Any]) -> list[Any]:
    losses = torch.tensor([0.1, 2.0, 0.3, 5.0, 0.2, 1.0])
    batch = losses, torch.zeros(6)
    result = evaluate(torch.clone, [batch], {"loss": Mean(torch.add)}, ids=lambda _: list("abcdef"))
    return sorted(find(result))
