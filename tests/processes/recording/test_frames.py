"""Looking at a frame must free nothing: a destructor could let its thread return from it."""

from helpers import python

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


def test_a_collection_in_the_sampler_does_not_crash_the_process():
    assert python("-c", COLLECTS_ALL_THE_TIME).stdout == "survived\n"
