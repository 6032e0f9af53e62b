import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, Total, numbered, python

import evalkit
from evalkit.base.interrupts import interruptible, uninterrupted


@pytest.fixture
def seen():
    """What has happened, with "Ctrl-C" wherever the handler ran."""
    events = []
    before = signal.signal(signal.SIGINT, lambda *_: events.append("Ctrl-C"))
    yield events
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_anywhere_leaves_nothing_behind():
    done = python(ROOT / "tests" / "interrupts.py")
    assert done.returncode == 0 and done.stdout.count("places") == 8, done.stderr
    assert " 0 places" not in done.stdout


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
            press()
            seen.append("waited")
        press()
        seen.append("given back")
    assert seen == ["taken", "Ctrl-C", "Ctrl-C", "waited", "given back", "Ctrl-C"]


def test_a_second_one_is_never_held(seen):
    with uninterrupted():
        press()
        press()
        seen.append("end")
    assert seen == ["Ctrl-C", "end"]


def test_another_thread_neither_opens_nor_shuts_the_gate(seen):
    def elsewhere(block):
        with block():
            press()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(elsewhere, uninterrupted).result()
        with uninterrupted():
            threads.submit(elsewhere, interruptible).result()
            seen.append("end")
    assert seen == ["Ctrl-C", "end", "Ctrl-C"]


def test_a_handler_that_the_model_sets_is_kept(seen):
    def model(inputs):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return inputs

    evalkit.evaluate(model, numbered(1), {"m": Total()}, strategy="thread")
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_users_code_is_interrupted_at_once(seen):
    def noting(name, value):
        press()
        seen.append(name)
        return value

    def batches():
        yield noting("data", (1, 1))

    def build():
        return noting("build", {"m": Total(lambda _: noting("update", None))})

    evalkit.evaluate(lambda inputs: noting("predict", inputs), batches(), build)
    assert seen[1::2] == ["build", "data", "predict", "update"] and set(seen[::2]) == {"Ctrl-C"}
