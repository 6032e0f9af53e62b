"""The lessons' exercises. Each checks values and counts, and never seconds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from evalkit.base.checks import one_of
from evalkit.distributed.launcher import launch
from evalkit.experiments.agreement import worst_difference
from evalkit.experiments.evaluation import evaluate
from evalkit.recording.session import profiling
from evalkit.report.profile import Profile
from evalkit.workshop.aids import syncs

_LABELS = torch.tensor([0, 1, 1, 0]), torch.tensor([0, 1, 0, 0])


class Exercise(NamedTuple):
    looks_at: str
    observe: Callable[[Any], Any]
    expected: Any
    hint: str


def _calls(profile: Profile, *phases: str) -> dict[str, int]:
    counted = profile.spans().query("source == 'explicit' and name == ''").phase.value_counts()
    return {phase: int(counted.get(phase, 0)) for phase in phases}


def _decodes(decode: Callable[[Any], Any]) -> dict[str, Any]:
    with profiling(auto=False) as profile:
        labels = decode(torch.eye(3))
    return {"labels": labels.tolist(), **_calls(profile, "decode")}


def _merged(kind: Any) -> dict[str, float]:
    first, second = kind(), kind()
    first.update(torch.tensor([1.0, 2.0]), torch.zeros(2))
    second.update(torch.tensor([7.0]), torch.zeros(1))
    first.merge(second)
    both, other = first.compute(), second.compute()
    second.merge(kind())
    return {"merged": both, "other": other, "with an empty one": second.compute()}


def _in_workers(metric: Any) -> dict[str, Any]:
    result = evaluate(
        torch.clone, [(torch.eye(2), torch.tensor([0, 0]))], {"m": metric}, strategy="thread"
    )
    return {"accuracy": result.metrics["m"]["accuracy"]}


def _reads(build: Callable[[Callable[[], Any], list[str]], Any]) -> dict[str, Any]:
    def read() -> list[Any]:
        reads.append(1)
        return []

    reads: list[int] = []
    return {"scorers": list(build(read, ["UPOS", "Case", "Number"])), "reads": len(reads)}


def _loads(wrap: Callable[[Any], Any]) -> dict[str, Any]:
    with profiling(auto=False) as profile:
        items = list(wrap(range(4)))
    return {"items": items, "on a thread": "prefetch" in set(profile.spans().lane)}


EXERCISES = {
    "1a": Exercise(
        "spans in each phase",
        lambda profile: _calls(profile, "predict", "accumulate"),
        {"predict": 4, "accumulate": 4},
        "A phase wraps a function: timed.predict(model) is the model, timed.",
    ),
    "1b": Exercise(
        "one call on a 3 x 3 identity matrix",
        _decodes,
        {"labels": [0, 1, 2], "decode": 1},
        "timed.phase('decode') makes a phase, which wraps a function as the others do.",
    ),
    "2a": Exercise(
        "building scorers for three tasks",
        _reads,
        {"scorers": ["UPOS", "Case", "Number"], "reads": 1},
        "Call read() once, before the comprehension, and hand its result to lexicon().",
    ),
    "2b": Exercise(
        "sentences needed",
        int,
        1600,
        "An error bar shrinks with the square root of the number of sentences.",
    ),
    "3a": Exercise(
        "errors of 1 and 2, merged with an error of 7",
        _merged,
        {"merged": 7.0, "other": 7.0, "with an empty one": 7.0},
        "The worst of two workers is the larger of their worsts. Leave `other` as it is.",
    ),
    "3b": Exercise(
        "scores for classes 0 and 1, against two labels of 0",
        _in_workers,
        {"accuracy": 0.5},
        "Apply(fn, metric) feeds the metric what fn returns: here (output.argmax(1), target).",
    ),
    "4a": Exercise(
        "3 right out of 4",
        lambda count: {"count": int(count(*_LABELS)), "syncs": syncs(count)},
        {"count": 3, "syncs": False},
        "Return the tensor. Whoever wants the number can ask once, at the end.",
    ),
    "4b": Exercise(
        "the labels 0, 1, 0, 0",
        lambda count: {"counts": count(*_LABELS).tolist(), "syncs": syncs(count)},
        {"counts": [3, 1, 0], "syncs": False},
        "bincount's shape depends on the values. Add ones into zeros with index_add_(0, at, ones).",
    ),
    "5a": Exercise(
        "iterating range(4) through it",
        _loads,
        {"items": [0, 1, 2, 3], "on a thread": True},
        "evalkit.prefetch(iterable, queue_size=4) takes any iterable.",
    ),
    "5b": Exercise(
        "the batches",
        lambda source: [batch.tolist() for batch in source],
        [[0, 1, 2, 3], [4, 5, 6, 7], [8]],
        "DataWorkers(fetch, batch_size=4) regroups chunks, and keeps the tail.",
    ),
    "6a": Exercise(
        "samples that a padding sampler scores",
        int,
        16,
        "Every rank gets as many as the fullest one: 10 over 8 ranks, rounded up.",
    ),
    "6b": Exercise(
        "each of 3 ranks' batches of range(7)",
        lambda own: launch(own, devices=["cpu"] * 3),
        [[0, 3, 6], [1, 4], [2, 5]],
        "evalkit.shard(batches) gives this rank's share. Make a list of it.",
    ),
}


def hint(name: str) -> None:
    """Print a hint for an exercise."""
    print(EXERCISES[one_of("The exercise", name, EXERCISES)].hint)


def check(name: str, answer: Any) -> None:
    """Show your result beside the expected one. Raises AssertionError if they differ."""
    exercise = EXERCISES[one_of("The exercise", name, EXERCISES)]
    try:
        yours = "nothing yet" if answer is ... else exercise.observe(answer)
    except Exception as error:
        yours = f"{type(error).__name__}: {error}".partition("\n")[0]
    print(
        f"Exercise {name}: {exercise.looks_at}\n  yours     {yours}\n  expected  "
        f"{exercise.expected}"
    )
    if not worst_difference(exercise.expected, yours, {}).allowed:
        raise AssertionError(f"Not yet. For a hint, run workshop.hint({name!r}).")
    print("Right.")
