"""Each exercise takes the right answers that people give, and none of the wrong ones.

An answer is code that runs after the exercise's own cell, or in place of its `...`.
"""

import re
import textwrap

import pytest
import torch
from lessons import build

import evalkit
from evalkit import workshop
from evalkit.workshop.exercises import EXERCISES

KNOWN = """
import functools, itertools, queue, random, threading
import numpy as np, torch, torch.nn.functional as F, evalkit
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, Subset, random_split
from evalkit import Settings, timed, workshop
from evalkit.metrics import Apply, Classification, Mean
from evalkit.workloads.tagging import TaskScorer, lexicon
accuracy = lambda result: result.scores["tags/accuracy"]
"""
PART = "evalkit.evaluate(model, DataLoader({}, 8), metrics)"
ANSWERS = {  # the right ones beside the lesson's own, and the wrong ones
    "1a": (
        [
            "with timed.predict:\n    out = model(inputs)\nwith timed.accumulate:\n"
            "    update(out, target)",
            "with timed.accumulate:\n    update(timed.predict(model)(inputs), target)",
            "f = timed.phase('predict')(model.forward)\n"
            "timed.accumulate(update)(f(inputs), target)",
        ],
        [
            "update(model(inputs), target)",
            "with timed.predict:\n    update(model(inputs), target)",
            "timed.predict(update)(timed.accumulate(model)(inputs), target)",
            "timed.accumulate(update)(timed.predict(model)(inputs), inputs)",
        ],
    ),
    "1b": (
        [
            "with timed.phase('decode'):\n    return scores.argmax(1)",
            "return timed.phase('decode')(torch.argmax)(scores, dim=-1).tolist()",
            "with timed.phase('decode'):\n    return scores.numpy().argmax(1)",
        ],
        [
            "return scores.argmax(1)",
            "return timed.predict(scores.argmax)(1)",
            "with timed.phase('decode'):\n    pass\nreturn scores.argmax(1)",
            "with timed.phase('decode'):\n    return scores.argmax(0)",
        ],
    ),
    "2a": (
        [
            "s = read()\nreturn {t: TaskScorer(t, lexicon(s, t)) for t in tasks}",
            "read = functools.cache(read)\n"
            "return [TaskScorer(t, lexicon(read(), t)) for t in tasks]",
            "s = read()\nfor t in tasks:\n    yield TaskScorer(t, lexicon(s, t))",
        ],
        [
            "read()\nreturn tasks",
            "return [TaskScorer(t, lexicon(read(), t)) for t in tasks]",
            "read()\nreturn [TaskScorer(t, lexicon([], t)) for t in tasks]",
        ],
    ),
    "2b": (
        ["needed = 1600", "needed = np.int64(16) * 100", "needed = torch.tensor(40.0) ** 2"],
        ["needed = 400", "needed = 1600.9"],
    ),
    "3a": (
        [
            "if other.worst > self.worst:\n    self.worst = other.worst",
            "self.worst = np.maximum(self.compute(), other.compute())\nreturn self",
            "self.update(torch.tensor(other.worst), torch.tensor(0))",
        ],
        [
            "self.worst += other.worst",
            "self.worst = other.worst",
            "return max(self.worst, other.worst)",
            "self.worst = other.worst = max(self.worst, other.worst)",
        ],
    ),
    "3b": (
        [
            "metric = Apply(lambda o, t: (-o, t), Classification(3))",
            "metric = Mean(lambda o, t: (o.min(-1).indices == t).float())",
            "class Nearest(Classification):\n    def update(self, o, t):\n"
            "        super().update(-o, t)\nmetric = Nearest(3)",
            "metric = Apply(lambda o, t: (o.argmin(1), t), {'labels': Classification(3)})",
        ],
        [
            "metric = Classification(3)",
            "metric = Apply(lambda o, t: (o.argmax(1), t), Classification(3))",
        ],
    ),
    "4a": (
        [
            "return predicted.eq(target).count_nonzero()",
            "return sum(predicted == target)",
            "return (predicted == target).sum(0, keepdim=True)",
            "return len(target) - (predicted != target).float() @ torch.ones_like(target).float()",
        ],
        [
            "return (predicted == target).sum().item()",
            "return len(predicted[predicted == target])",
            "print(right := (predicted == target).sum())\nreturn right",
            "return (predicted != target).sum()",
        ],
    ),
    "4b": (
        [
            "return target.new_zeros(3).index_add_(0, target, torch.ones_like(target))",
            "return [(target == label).sum() for label in range(3)]",
            "return one_hot(target, 3).sum(0)",
            "return {label: (target == label).sum() for label in range(3)}",
            "return (target[:, None] == torch.arange(3, device=target.device)).float().sum(0)",
        ],
        [
            "return target.bincount(minlength=3)",
            "return one_hot(predicted, 3).sum(0)",
            "return torch.zeros(3).long().index_add_(0, target, torch.ones_like(target))",
        ],
    ),
    "4c": (
        [
            "return evalkit.prefetch(source, 10)",
            "with evalkit.prefetch(source, queue_size=4) as it:\n    yield from it",
            "line, end = queue.Queue(4), object()\n"
            "fill = lambda: [line.put(it) for it in itertools.chain(source, [end])]\n"
            "threading.Thread(target=fill).start()\nreturn iter(line.get, end)",
        ],
        ["return evalkit.prefetch(source, 1)", "return list(source)", "return source"],
    ),
    "5a": (
        [
            "print(evalkit.evaluate(model, loader, metrics, subset=100, seed=3))",
            "seeded = torch.Generator().manual_seed(1)\n"
            + PART.format("random_split(loader.dataset, [0.25, 0.75], seeded)[0]"),
            "model.eval()\nrandom.seed(0)\n"
            "for images, labels in random.sample(list(loader), len(loader) // 4):\n"
            "    metrics['digits'].update(model(images), labels)",
        ],
        [
            "return evalkit.evaluate(model, loader, metrics)",
            "drawn = np.random.default_rng(0).choice(400, 100)\n"
            "evalkit.evaluate(model, DataLoader(Subset(loader.dataset, drawn)), metrics)",
            PART.format("random_split(loader.dataset, [0.25, 0.75])[0]"),
            PART.format("Subset(loader.dataset, range(100))"),
            PART.format("Subset(loader.dataset, range(0, 400, 4))"),
        ],
    ),
    "5b": (
        [
            "return result.cases.nlargest(3, 'loss').id",
            "return set(result.cases.sort_values('loss').id.tolist()[-3:])",
            "return result.cases.set_index('id').loss.nlargest(3).index",
        ],
        [
            "return result.cases.nsmallest(3, 'loss').id",
            "return result.cases.nlargest(3, 'loss').index",
        ],
    ),
    "6a": (
        ["scored = 16.0", "scored = np.ceil(10 / 8) * 8", "scored = 10 + -10 % 8"],
        ["scored = 10", "scored = 16.5"],
    ),
    "6b": (
        [
            "return evalkit.shard(range(7))",
            "return range(7)[rank.index :: rank.world_size]",
            "return torch.arange(7).tensor_split(rank.world_size)[rank.index]",
        ],
        [
            "return list(range(7))",
            "return range(rank.index, 7, 3)",
            "return list(range(rank.index, 6, 3))",
            "return torch.utils.data.DistributedSampler(range(7))",
        ],
    ),
    "8a": (
        [
            "n = max(map(len, sentences))\nreturn [s + [0] * (n - len(s)) for s in sentences]",
            "n = max(map(len, sentences))\nreturn [np.pad(s, (0, n - len(s))) for s in sentences]",
            "rows = torch.zeros(len(sentences), max(map(len, sentences)))\n"
            "for row, s in zip(rows, sentences):\n    row[..., : len(s)] = s\nreturn rows",
        ],
        [
            "return torch.nn.utils.rnn.pad_sequence(sentences)",
            "return [np.pad(s, (0, 3 - len(s))) for s in sentences]",
            "return [s[..., :1] for s in sentences]",
            "return [F.pad(s, (0, len(sentences[0]) - len(s))) for s in sentences]",
        ],
    ),
    "8b": (
        [
            "settings = Settings(batch_size=2, sort_by=lambda s: len(s['input_ids']))",
            "settings = Settings(sort_by=lambda s: -s['labels'].numel(), batch_size=2)",
            "settings = Settings(batch_size=2, sort_by='length', channels_last=True)",
        ],
        [
            "settings = Settings(batch_size=2)",
            "settings = Settings(batch_size=2, sort_by=len)",
            "settings = Settings(batch_size=2, sort_by=lambda s: s['input_ids'].sum())",
        ],
    ),
    "9a": (
        [
            "model.load_state_dict(sorted(results, key=accuracy)[-1].weights)",
            "at = np.argmax([it.metrics['tags']['accuracy'] for it in results])\n"
            "model.load_state_dict(results[at].weights)\nreturn model",
            "best = max(results, key=lambda it: (accuracy(it), it.step))\n"
            "for name, value in model.state_dict().items():\n    value.copy_(best.weights[name])",
        ],
        [
            "model.load_state_dict(results[-1].weights)",
            "return max(results, key=accuracy).weights",
        ],
    ),
    "9b": (
        ["saved = 18", "saved = 10 * 7 - (10 * 5 + 2.0)", "saved = sum([2] * 9)"],
        ["saved = 20", "saved = 52"],
    ),
}
SLOW = ["4c", "6b"]  # their checks wait for a thread, or start ranks


def cells_of(name):
    [lesson] = [build.read(it) for it in build.LESSONS if build.number(it) == name[:-1]]
    [at] = [n for n, it in enumerate(lesson.cells) if f'workshop.check("{name}"' in it.source]
    return lesson.cells[at - 1].source, lesson.cells[at].source


def filled_in(cell, answer):
    blanks = r"(?m)^( *).*\.\.\.  # your code here(\n.*# your code here)*"
    return re.sub(blanks, lambda it: textwrap.indent(answer, it[1]), build.unsolved(cell))


def check_answers(name, capsys):
    (cell, check), (right, wrong) = cells_of(name), ANSWERS[name]

    def message(code):
        exec(KNOWN + code, namespace := {})
        try:
            exec(check, namespace)
        except AssertionError as error:
            return str(error)
        return capsys.readouterr().out.splitlines()[-1]

    exercise = EXERCISES[name]
    assert filled_in(cell, exercise.solution) == cell.replace("  # solution", "")
    assert len(right) >= 3 and len(wrong) >= 2
    for answer in [exercise.solution, *right]:
        assert message(filled_in(cell, answer)) == f"Exercise {name} is right.", answer
    for answer in wrong:
        said = message(filled_in(cell, answer))
        assert "not right yet" in said and exercise.hint in said, answer
        assert exercise.solution not in said
        assert not re.search(rf"\b{re.escape(str(exercise.expected).removesuffix('.0'))}\s", said)
    capsys.readouterr()
    untouched = f"Exercise {name} is not done yet. Replace each `...` with your code."
    assert message(build.unsolved(cell)) == untouched and not capsys.readouterr().out


@pytest.mark.parametrize("name", [it for it in EXERCISES if it not in SLOW])
def test_an_exercise_is_judged_by_its_result(name, capsys):
    check_answers(name, capsys)


def test_a_wrong_answer_is_shown_and_the_solution_only_on_request(capsys):
    with pytest.raises(AssertionError, match="yours gave 10") as wrong:
        workshop.check("6a", 10)
    workshop.hint("6a")
    assert "16" not in str(wrong.value) + capsys.readouterr().out
    workshop.solution("6a")
    assert capsys.readouterr().out == "scored = 8 * 2\n"


@pytest.mark.parametrize("show", [print, str, "{}".format, float, bool, torch.Tensor.tolist])
def test_showing_or_reading_a_value_is_a_sync(show):
    assert workshop.syncs(lambda _, target: show(target.sum()))


def test_a_tensor_left_on_the_cpu_is_named_and_not_taken_for_a_sync():
    with pytest.raises(evalkit.InputError, match=r"index_add_\(\) gets a tensor on the CPU"):
        workshop.syncs(lambda it: torch.zeros(3).long().index_add_(0, it, it), torch.ones(2).long())
