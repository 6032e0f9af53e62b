"""The lessons' exercises. Each is judged by what an answer does, and never by seconds.

A hint points the way, and holds neither the code nor the value that is asked for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from evalkit.workshop import trying


class Exercise(NamedTuple):
    tried_on: str
    observe: Callable[[Any], Any]
    expected: Any
    hint: str
    solution: str


EXERCISES = {
    "1a": Exercise(
        "In one step",
        trying.timed_step,
        {"the model ran in": ["predict"], "update ran in": ["accumulate"], "it got": "both"},
        "A phase is a `with` block, as in the lesson's first loop. It also wraps a function.",
        "output = timed.predict(model)(inputs)\nreturn timed.accumulate(update)(output, target)",
    ),
    "1b": Exercise(
        "On two rows of scores",
        trying.decoded,
        {"labels": [2, 0], "in a phase named decode": True},
        "timed.phase takes a name, and gives a phase that works like the others.",
        'return timed.phase("decode")(scores.argmax)(1)',
    ),
    "2a": Exercise(
        "For three tasks",
        trying.scorers_built,
        {"ambiguous words": {"UPOS": 1, "Case": 0, "Number": 0}, "reads": 1},
        "Keep what read() returns, and use it for every task.",
        "sentences = read()\nreturn [TaskScorer(task, lexicon(sentences, task)) for task in tasks]",
    ),
    "2b": Exercise(
        "As a number of sentences",
        float,
        1600.0,
        "An error bar shrinks with the square root of the number of sentences.",
        "needed = 100 * (2 / 0.5) ** 2",
    ),
    "3a": Exercise(
        "With worst errors of 2 and 7",
        trying.merged,
        {"2 with 7": 7.0, "7 with 2": 7.0, "7 with nothing": 7.0, "the other is unchanged": True},
        "What would one metric have, if it had seen both workers' batches?",
        "self.worst = max(self.worst, other.worst)",
    ),
    "3b": Exercise(
        "On five rows of distances",
        trying.in_workers,
        0.6,
        "Classification takes the highest score. Apply(fn, metric) feeds it what fn returns.",
        "metric = Apply(lambda far, target: (far.argmin(1), target), Classification(3))",
    ),
    "4a": Exercise(
        "On seven labels",
        trying.counted,
        {"value": 5.0, "syncs": False},
        "Return a tensor. Whoever wants the number can ask once, at the end.",
        "return (predicted == target).sum()",
    ),
    "4b": Exercise(
        "On seven labels",
        trying.counted,
        {"value": [4.0, 3.0, 0.0], "syncs": False},
        "The result's shape must not depend on the values. Count one class, and then the others.",
        "return torch.stack([(target == label).sum() for label in range(3)])",
    ),
    "4c": Exercise(
        "While the loop held the first of 40 items",
        trying.loaded_ahead,
        {"loaded ahead": "enough", "all in order": True},
        "The lesson's prefetcher takes any iterable, and its queue has a size.",
        "return evalkit.prefetch(source, queue_size=4)",
    ),
    "5a": Exercise(
        "On 400 samples, twice",
        trying.drawn,
        {"a quarter": True, "each once": True, "at random": True, "the same again": True},
        "evaluate can draw the samples for you. If you draw them yourself, fix the seed.",
        "return evalkit.evaluate(model, loader, metrics, subset=0.25)",
    ),
    "5b": Exercise(
        "On six cases, a to f",
        trying.worst_cases,
        ["b", "d", "f"],
        "result.cases is a DataFrame. The ids are a column, and not its index.",
        'return list(result.cases.nlargest(3, "loss").id)',
    ),
    "6a": Exercise(
        "As a number of samples",
        float,
        16.0,
        "Every rank gets as many as the fullest one.",
        "scored = 8 * 2",
    ),
    "6b": Exercise(
        "In two jobs",
        trying.shared_out,
        {
            "2 ranks": {"together": list(range(7)), "sizes": [3, 4]},
            "3 ranks": {"together": list(range(7)), "sizes": [2, 2, 3]},
        },
        "A rank knows its index and the world_size. The lesson also has a function for this.",
        "return list(evalkit.shard(range(7)))",
    ),
    "8a": Exercise(
        "On two batches",
        trying.padded,
        [[[5.0, 0.0, 0.0], [7.0, 8.0, 9.0], [3.0, 2.0, 0.0]], [[4.0], [6.0]]],
        "Find the longest sentence of this batch, and add zeros at the end of the others.",
        "return torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True)",
    ),
    "8b": Exercise(
        "On sentences of 2, 9, 3 and 8 words",
        trying.batched,
        [[2, 3], [8, 9]],
        "It takes two settings: one for the size, and one for the order.",
        'settings = Settings(batch_size=2, sort_by="length")',
    ),
    "9a": Exercise(
        "With accuracies of 0.6, 0.8 and 0.7 at steps 10, 20 and 30",
        trying.restored,
        "the weights of step 20",
        "The last result need not be the best. Each one carries a state dict.",
        "best = max(results, key=accuracy)\nreturn model.load_state_dict(best.weights)",
    ),
    "9b": Exercise(
        "As a number of minutes",
        float,
        18.0,
        "A pass hides behind the next epoch. Does every pass have one?",
        "saved = (10 - 1) * 2",
    ),
}
