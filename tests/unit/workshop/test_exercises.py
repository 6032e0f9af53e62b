"""Each exercise takes the right answers that people give, and none of the wrong ones."""

import functools
import itertools

import pytest
import torch
from torch.nn.functional import one_hot, pad
from torch.nn.utils.rnn import pad_sequence

import evalkit
from evalkit import DataWorkers, Settings, evaluate, prefetch, shard, timed, workshop
from evalkit.metrics import Apply, Classification
from evalkit.workloads.tagging import TaskScorer, lexicon
from evalkit.workshop.exercises import EXERCISES


class Later(functools.partial):
    """An answer that is made when its test runs."""


def loop(model, update, auto=True):
    with evalkit.profiling(auto=auto) as profile:
        for _ in range(4):
            update(model(1))
    return profile


def argmax(scores):
    return scores.argmax(1)


def in_a_block(scores):
    with timed.phase("decode"):
        return argmax(scores)


def scorers(sentences, tasks):
    return [TaskScorer(task, lexicon(sentences, task)) for task in tasks]


def merging(merge):
    class Worst:
        worst = 0.0

        def update(self, output, target):
            self.worst = max(self.worst, (output - target).abs().max().item())

        def compute(self):
            return self.worst

        def merge(self, other):
            self.worst = merge(self.worst, other.worst)

    return Worst


def three(number):
    return torch.arange(3) + 3 * number if number < 3 else None


def ones_into(zeros):
    return lambda _, t: zeros(t).index_add_(0, t.flatten(), torch.ones_like(t.flatten()))


def length(sample):
    return len(sample["input_ids"])


def accuracy(result):
    return result.metrics["tags"]["accuracy"]


def loading(choose):
    return lambda model, results: model.load_state_dict(choose(results).weights)


def reseeded(seeds):
    return lambda *job: evaluate(*job, subset=0.25, seed=next(seeds))


PREDICT, ACCUMULATE = timed.predict(abs), timed.accumulate(abs)
ANSWERS = {  # the right ones, and the wrong ones
    "1a": (
        [Later(loop, PREDICT, ACCUMULATE), Later(loop, PREDICT, ACCUMULATE, auto=False)],
        [Later(loop, abs, abs), Later(loop, PREDICT, PREDICT)],
    ),
    "1b": (
        [timed.phase("decode")(argmax), in_a_block],
        [argmax, timed.predict(argmax), timed.phase("decode")],
    ),
    "2a": (
        [
            lambda read, tasks: scorers(read(), tasks),
            lambda read, tasks: dict(zip(tasks, scorers(read(), tasks), strict=True)),
        ],
        [
            lambda read, tasks: (read(), tasks)[1],
            lambda read, tasks: [scorers(read(), [task])[0] for task in tasks],
            lambda read, tasks: (read(), scorers([], tasks))[1],
        ],
    ),
    "2b": ([1600, 100 * (2 / 0.5) ** 2], [400, 1600.9]),
    "3a": (
        [merging(max), merging(lambda a, b: b if b > a else a)],
        [merging(min), merging(lambda a, b: a + b), merging(lambda a, b: b)],
    ),
    "3b": (
        [
            Apply(lambda output, target: (output.argmax(1), target), Classification(2)),
            Apply(lambda output, target: (output.max(-1).indices, target), Classification(2)),
        ],
        [Classification(2), Apply(lambda o, t: (o.argmin(1), t), Classification(2))],
    ),
    "4a": (
        [lambda p, t: (p == t).sum(), lambda p, t: p.eq(t).count_nonzero()],
        [
            lambda p, t: (p == t).sum().item(),
            lambda p, t: (print((p == t).sum()), (p == t).sum())[1],
            lambda p, t: (p != t).sum(),
            lambda p, t: (p == t).sum() + 0.5,
        ],
    ),
    "4b": (
        [
            ones_into(lambda t: t.new_zeros(3)),
            lambda _, t: torch.stack([(t == label).sum() for label in range(3)]),
            lambda _, t: one_hot(t.flatten(), 3).sum(0),
        ],
        [
            lambda _, t: t.flatten().bincount(minlength=3),
            ones_into(lambda t: torch.zeros(3).long()),
        ],
    ),
    "5a": (
        [lambda it: prefetch(it, queue_size=4), lambda it: prefetch(it, 3)],
        [lambda it: prefetch(it, queue_size=1000), lambda it: prefetch(it, 1), list, iter],
    ),
    "5b": (
        [Later(DataWorkers, three, batch_size=4), torch.arange(9).split(4)],
        [Later(DataWorkers, three), torch.arange(8).split(4)],
    ),
    "6a": ([16, 16.0], [10, 16.5]),
    "6b": (
        [lambda _: list(shard(range(7))), lambda it: list(range(it.index, 7, it.world_size))],
        [lambda _: list(range(7)), lambda it: list(range(it.index, 6, 3))],
    ),
    "8a": (
        [
            functools.partial(pad_sequence, batch_first=True),
            lambda all_: torch.stack([pad(it, (0, max(map(len, all_)) - len(it))) for it in all_]),
        ],
        [pad_sequence, lambda all_: torch.stack([pad(it, (0, 3 - len(it))) for it in all_])],
    ),
    "8b": (
        [Settings(batch_size=2, sort_by=it) for it in (length, lambda s: -len(s["labels"]))],
        [Settings(batch_size=2), Settings(sort_by=length), Settings(batch_size=2, sort_by=len)],
    ),
    "9a": (
        [loading(lambda all_: max(all_, key=accuracy)), loading(lambda all_: all_[1])],
        [loading(lambda all_: all_[-1]), lambda _, results: max(results, key=accuracy)],
    ),
    "9b": ([18, 9 * 2.0], [20, 52]),
    "10a": (
        [functools.partial(evaluate, subset=0.25), functools.partial(evaluate, subset=100, seed=3)],
        [
            evaluate,
            reseeded(itertools.count()),
            lambda model, loader, metrics: evaluate(model, list(loader)[:10], metrics),
        ],
    ),
    "10b": (
        [
            lambda it: it.cases.nlargest(3, "loss").id,
            lambda it: it.cases.sort_values("loss").id.tolist()[-3:],
        ],
        [
            lambda it: it.cases.nsmallest(3, "loss").id,
            lambda it: it.cases.nlargest(3, "loss").index,
        ],
    ),
}


SLOW = ["5a", "6b"]  # their checks wait for a thread, or start ranks


def check_answers(name):
    right, wrong = ([it() if isinstance(it, Later) else it for it in own] for own in ANSWERS[name])
    for answer in right:
        workshop.check(name, answer)
    for answer in [*wrong, ..., None]:
        with pytest.raises(AssertionError, match=rf"hint\('{name}'\)"):
            workshop.check(name, answer)


@pytest.mark.parametrize("name", [it for it in EXERCISES if it not in SLOW])
def test_right_answers_pass_and_wrong_ones_do_not(name):
    check_answers(name)


def test_a_wrong_answer_is_shown_beside_the_expected_one(capsys):
    with pytest.raises(AssertionError):
        workshop.check("6a", 10)
    assert "yours     10\n  expected  16" in capsys.readouterr().out


@pytest.mark.parametrize("show", [print, str, "{}".format, float, bool, torch.Tensor.tolist])
def test_showing_or_reading_a_value_is_a_sync(show):
    assert workshop.syncs(lambda _, target: show(target.sum()))


def test_a_tensor_left_on_the_cpu_is_named_and_not_taken_for_a_sync():
    with pytest.raises(evalkit.InputError, match=r"index_add_\(\) gets a tensor on the CPU"):
        workshop.syncs(ones_into(lambda _: torch.zeros(3).long()))
