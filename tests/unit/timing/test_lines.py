import functools
import sys

import pytest
import torch
from helpers import numbered

import evalkit


def careless(function):
    def wrapper(*args):
        return function(*args)

    return wrapper


def plain(count):
    return sum(range(count))  # plain


@torch.no_grad()
def decorated(count):
    return sum(range(count))  # decorated


@careless
def hidden(count):
    return sum(range(count))  # hidden


class Counter:
    total = 0

    def reset(self):
        self.total = 0

    def update(self, count, target=None):
        self.total += int(count)  # method

    def merge(self, other):
        self.total += other.total

    def compute(self):
        return self.total


@pytest.mark.parametrize(
    ("target", "mark"),
    [
        (plain, "plain"),
        (decorated, "decorated"),
        (hidden, "hidden"),
        (Counter().update, "method"),
        (functools.partial(evalkit.timed.truth(plain)), "plain"),
    ],
)
def test_the_users_own_source_is_shown(target, mark):
    with evalkit.profiling(lines=[target]) as profile:
        for _ in range(3):
            target(10)
    lines = profile.lines()
    assert lines[lines.source.str.endswith(f"# {mark}")].hits.tolist() == [3]
    assert list(lines.columns[:5]) == ["file", "line", "function", "phase", "seconds"]
    assert f"# {mark}" in str(profile)


def test_an_earlier_tracer_is_restored():
    def tracer(*_):
        return None

    original, code = sys.gettrace(), plain.__code__
    sys.settrace(tracer)
    try:
        with evalkit.profiling(lines=[plain]):
            plain(1)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(original)
    assert plain.__code__ is code


def test_lines_are_timed_in_workers(strategy):
    with evalkit.profiling(lines=[Counter.update]) as profile:
        evalkit.evaluate(abs, numbered(7), {"n": Counter()}, strategy=strategy, workers=2)
    assert profile.lines().hits.tolist() == [7]


def test_only_python_functions_can_be_traced():
    with pytest.raises(evalkit.InputError, match="functions written in Python"):
        evalkit.profiling(lines=[len])
