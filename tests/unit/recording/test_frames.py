"""Looking at a frame must free nothing: a destructor could let its thread return from it."""

import gc
import sys
import weakref

import pytest
import torch

from evalkit.base.system.frames import no_collection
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
