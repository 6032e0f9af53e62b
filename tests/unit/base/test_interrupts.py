import faulthandler
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Total, numbered

import evalkit
from evalkit.base.system.interrupts import interruptible, uninterrupted


def press():
    signal.raise_signal(signal.SIGINT)


def test_it_is_held_until_the_outermost_block_ends(seen):
    handler = signal.getsignal(signal.SIGINT)
    with uninterrupted():
        with uninterrupted():
            press()
        seen.append("end")
    assert seen == ["end", "Ctrl-C"] and signal.getsignal(signal.SIGINT) is handler


def test_it_passes_in_an_interruptible_part_alone(seen):
    with uninterrupted():
        press()
        seen.append("taken")
        with interruptible():
            seen.append("waited")
    with uninterrupted():
        with interruptible():
            pass
        press()
        seen.append("given back")
    assert seen == ["taken", "Ctrl-C", "waited", "given back", "Ctrl-C"]


@pytest.mark.parametrize("first_in", [uninterrupted, interruptible])
def test_only_the_first_is_ever_held_and_none_is_lost(seen, first_in):
    with uninterrupted():
        with first_in():
            press()
        press()
        press()
        seen.append("end")
    assert seen == ["Ctrl-C"] * 3 + ["end"]


def test_another_thread_neither_opens_nor_shuts_the_gate(seen):
    def elsewhere(block):
        with block():
            inside.wait()
            inside.wait()

    def press_while_inside(block):
        done = threads.submit(elsewhere, block)
        inside.wait()
        press()
        seen.append("pressed")
        inside.wait()
        done.result()

    inside = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(1) as threads:
        press_while_inside(uninterrupted)
        with uninterrupted():
            press_while_inside(interruptible)
    assert seen == ["Ctrl-C", "pressed", "pressed", "Ctrl-C"]


def test_a_native_handler_stays_in_place(seen, tmp_path):
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGINT, file, all_threads=False, chain=True)
        try:
            with uninterrupted():
                press()
                seen.append("end")
            press()
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert seen == ["end", "Ctrl-C", "Ctrl-C"]
    assert (tmp_path / "stacks").read_text().count("in press") == 2


def test_a_handler_that_the_model_sets_is_kept(seen):
    def model(inputs):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return inputs

    evalkit.evaluate(model, numbered(1), {"m": Total()}, strategy="thread")
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


@pytest.mark.parametrize("where", ["build", "reset", "eval", "data", "predict", "update"])
@pytest.mark.parametrize("chained", [False, True])
def test_users_code_is_interrupted_at_once(seen, where, chained):
    def at(place, value=None):
        if place == where and not seen:
            press()
            seen.append(place)
        return value

    class Model(torch.nn.Module):
        def eval(self):
            return at("eval", self)

        def forward(self, inputs):
            return at("predict", inputs)

    class Metric(Total):
        def reset(self):
            at("reset")

    def batches():
        yield at("data", (1, 1))

    def build():
        if chained:  # as a library may, when it is imported
            before = signal.signal(signal.SIGINT, lambda *arguments: before(*arguments))
        return at("build", {"m": Metric(lambda _: at("update"))})

    evalkit.evaluate(Model(), batches(), build)
    assert seen == ["Ctrl-C", where]
