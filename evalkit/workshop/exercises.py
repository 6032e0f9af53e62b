"""The lessons' exercises. Each checks values and counts, and never seconds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from evalkit.base.checks import one_of
from evalkit.distributed.launcher import launch
from evalkit.trials.agreement import worst_difference
from evalkit.workshop import trying
from evalkit.workshop.syncing import syncs

_LABELS = torch.tensor([0, 1, 1, 0]), torch.tensor([0, 1, 0, 0])


class Exercise(NamedTuple):
    looks_at: str
    observe: Callable[[Any], Any]
    expected: Any
    hint: str


EXERCISES = {
    "1a": Exercise(
        "spans in each phase",
        lambda profile: trying.calls(profile, "predict", "accumulate"),
        {"predict": 4, "accumulate": 4},
        "A phase wraps a function: timed.predict(model) is the model, timed.",
    ),
    "1b": Exercise(
        "one call on a 3 x 3 identity matrix",
        trying.decoded,
        {"labels": [0, 1, 2], "decode": 1},
        "timed.phase('decode') makes a phase, which wraps a function as the others do.",
    ),
    "2a": Exercise(
        "building scorers for three tasks",
        trying.scorers_built,
        {"ambiguous words": {"UPOS": 1, "Case": 0, "Number": 0}, "reads": 1},
        "Call read() once, before the comprehension, and hand its result to lexicon().",
    ),
    "2b": Exercise(
        "sentences needed",
        float,
        1600,
        "An error bar shrinks with the square root of the number of sentences.",
    ),
    "3a": Exercise(
        "errors of 1 and 2, merged with an error of 7",
        trying.merged,
        {"merged": 7.0, "other": 7.0, "with an empty one": 7.0, "with itself": 7.0},
        "The worst of two workers is the larger of their worsts. Leave `other` as it is.",
    ),
    "3b": Exercise(
        "four rows of scores, of which three are right",
        trying.in_workers,
        {"accuracy": 0.75, "uses Apply": True},
        "Apply(fn, metric) feeds the metric what fn returns: here (output.argmax(1), target).",
    ),
    "4a": Exercise(
        "3 right out of 4",
        lambda count: {"count": torch.as_tensor(count(*_LABELS)).item(), "syncs": syncs(count)},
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
        "taking one of 40 items, and then the rest",
        trying.loaded_ahead,
        {"ahead": 4, "all in order": True},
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
        float,
        16,
        "Every rank gets as many as the fullest one: 10 over 8 ranks, rounded up.",
    ),
    "6b": Exercise(
        "each of 3 ranks' batches of range(7)",
        lambda own: launch(own, devices=["cpu"] * 3),
        [[0, 3, 6], [1, 4], [2, 5]],
        "evalkit.shard(batches) gives this rank's share. Make a list of it.",
    ),
    "8a": Exercise(
        "two batches of two sentences",
        trying.padded,
        [[[7, 8, 9], [5, 0, 0]], [[4], [6]]],
        "pad_sequence(sentences, batch_first=True) pads with zeros, to the longest.",
    ),
    "8b": Exercise(
        "the batches made of sentences of 2, 9, 3 and 8 words",
        trying.batched,
        [[2, 3], [8, 9]],
        "sort_by is a function of one sample, such as the length of its 'input_ids'.",
    ),
    "9a": Exercise(
        "the step of the model's weights, after scores of 0.6, 0.8 and 0.7 at 10, 20 and 30",
        trying.restored,
        20,
        "max(results, key=...) finds the best result, and its `weights` are a state dict.",
    ),
    "9b": Exercise(
        "minutes saved",
        float,
        18,
        "Each pass but the last hides behind the next epoch. The last has nothing to hide behind.",
    ),
    "10a": Exercise(
        "400 samples in order",
        trying.drawn,
        {"samples": 100, "from all over": True, "same again": True},
        "evaluate(..., subset=0.25) draws at random, and the same samples for the same seed.",
    ),
    "10b": Exercise(
        "six cases, a to f, with losses of 0.1, 2, 0.3, 5, 0.2 and 1",
        trying.worst_cases,
        ["b", "d", "f"],
        "result.cases is a DataFrame: nlargest(3, 'loss') has the rows, and `id` is a column.",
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
    yours = int(yours) if isinstance(yours, float) and yours.is_integer() else yours
    print(
        f"Exercise {name}: {exercise.looks_at}\n  yours     {yours}\n  expected  "
        f"{exercise.expected}"
    )
    if not worst_difference(exercise.expected, yours, {}).allowed:
        wrong = AssertionError(f"Not yet. For a hint, run workshop.hint({name!r}).")
        # IPython shows this in place of a traceback, which would only be of the checker.
        wrong._render_traceback_ = lambda: [str(wrong)]  # type: ignore[attr-defined]
        raise wrong
    print("Right.")
