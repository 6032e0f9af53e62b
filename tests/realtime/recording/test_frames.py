"""Looking at a frame must free nothing: a destructor could let its thread return from it."""

import threading
import time

from evalkit.base.system import gil
from evalkit.base.system.frames import at_one_moment
from evalkit.recording.stacks import StackTable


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
            *_, caller, leaf = (stacks.points[it] for it in stacks.walk_another(places).stack)
            if was:
                line = caller.line - spin.__code__.co_firstlineno
                seen.add((*was, leaf.function.code.co_name, line))
    finally:
        done.set(), thread.join()
    assert seen == {("first", "first", 2), ("second", "second", 3)}
    assert at_one_moment(thread.ident) == ([], [])
