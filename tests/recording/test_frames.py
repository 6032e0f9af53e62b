"""Looking at a frame must free nothing: a destructor could let its thread return from it."""

import gc
import sys
import threading
import time
import weakref

import pytest
import torch
from helpers import python

from evalkit.base.system import gil
from evalkit.base.system.frames import at_one_moment, no_collection
from evalkit.recording.stacks import StackTable


def freed_by_a_second_look(self):
    stacks, freed = StackTable(sys._getframe()), []
    value = torch.ones(1)
    weakref.finalize(value, freed.append, "value")
    role = stacks.points[stacks.walk(sys._getframe()).stack[-1]].role
    value = None
    freed.clear()
    assert stacks.points[stacks.walk(sys._getframe()).stack[-1]].role == role
    return role.phase, freed[:]


@pytest.mark.parametrize(("method", "phase"), [("forward", "predict"), ("update", "accumulate")])
def test_a_second_look_at_a_frame_frees_nothing(method, phase):
    code = freed_by_a_second_look.__code__.replace(co_name=method)
    scorer = type("Scorer", (), {method: type(freed_by_a_second_look)(code, globals())})()
    assert getattr(scorer, method)() == (phase, [])


def test_a_frame_that_has_returned_is_let_go_at_the_next_look():
    class Scorer:
        def update(self, output):
            stacks.walk(sys._getframe())
            return weakref.ref(output)

    stacks = StackTable(sys._getframe())
    output = Scorer().update(torch.ones(1))
    stacks.walk(sys._getframe())
    assert output() is None


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_collector_is_paused_where_it_must_be_and_left_as_it_was(switch):
    switch()
    try:
        with no_collection():
            assert gc.isenabled() == (switch is gc.enable and sys.version_info >= (3, 12))
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def test_a_stack_is_of_one_moment_though_its_thread_runs_on():
    state, done = [], threading.Event()

    def first():
        state[:] = ["first"]
        abs(1), abs(1), abs(1)  # the GIL can pass after each call
        state[:] = []

    def second():
        state[:] = ["second"]
        abs(1), abs(1), abs(1)
        state[:] = []

    def spin():
        while not done.is_set():
            first()
            second()

    (thread := threading.Thread(target=spin)).start()
    stacks, seen = StackTable(None), set()
    try:
        for _ in range(50):
            places, (*_, was) = at_one_moment(thread.ident, *gil.hurried_nap(1e-4), state.copy)
            time.sleep(1e-4)  # it goes on
            *_, caller, leaf = (stacks.points[it] for it in stacks.walk_another(places, []).stack)
            if was:
                line = caller.line - spin.__code__.co_firstlineno
                seen.add((*was, leaf.function.code.co_name, line))
    finally:
        done.set(), thread.join()
    assert seen == {("first", "first", 2), ("second", "second", 3)}
    assert at_one_moment(thread.ident) == ([], [])


COLLECTS_ALL_THE_TIME = """
import gc, threading, time
import evalkit
from evalkit.recording.instruments import sampler

def give_up_the_gil(stage, _):
    if stage == "start" and threading.current_thread() is not threading.main_thread():
        time.sleep(0.003)

def nested(depth):
    return nested(depth - 1) if depth else time.sleep(1e-4)

def other(text="x" * 9, *rest):
    a, b, c, d, e, f, g, h = [[n] for n in range(8)]
    time.sleep(1e-3)

sampler.INTERVAL_NS = 200_000
with evalkit.profiling():
    gc.set_threshold(2, 10**6, 10**6)
    gc.callbacks.append(give_up_the_gil)
    for _ in range(1000):
        nested(8), other()
print("survived")
"""


@pytest.mark.slow
def test_a_collection_in_the_sampler_does_not_crash_the_process():
    assert python("-c", COLLECTS_ALL_THE_TIME).stdout == "survived\n"
