"""Ctrl-C at each place where Python can deliver it: `python tests/interrupts.py [--all]`.

A job is run once for each place that it passes, and interrupted there. It must end in
KeyboardInterrupt and leave nothing behind. Where Ctrl-C is held back, one place stands for its
whole function, and library code for the line of ours that called it, unless `--all` is given.
"""

import dis
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
import warnings

import psutil
import torch
import torch.distributed as dist
from helpers import Ordered, Total, eventually, numbered, workers_alive

import evalkit
from evalkit.base.system.interrupts import _Gate
from evalkit.recording.session import Session
from evalkit.timing.recorder import Active

GUARDED = Session.__exit__.__code__  # of any function that a `with` block decorates
METRICS, BATCHES, MODEL = {"sum": Total(), "order": Ordered()}, numbered(2), torch.nn.Identity()


def fetch(number):
    return BATCHES[number] if number < len(BATCHES) else None


def evaluating(batches=lambda: BATCHES, **options):
    return lambda: evalkit.evaluate(MODEL, batches(), METRICS, **options)


def by_hand(**options):
    """The user goes on after Ctrl-C, and gets an error or the scores of one set of batches."""
    with evalkit.AsyncEvaluator(METRICS, strategy="thread", **options) as pool:
        try:
            pool.update(1)
            pool.peek()
        except KeyboardInterrupt:
            try:
                pool.update(2)
                scores = pool.compute()
                assert scores in ({"sum": 2, "order": [2]}, {"sum": 3, "order": [1, 2]}), scores
                assert pool.peek().batches == len(scores["order"])
            except evalkit.BackgroundError as error:
                assert "interrupted half-way" in str(error)
            raise
        pool.reset()
        pool.close()


def feeding():
    with evalkit.profiling(), evalkit.DataWorkers(fetch) as source:
        with evalkit.prefetch(BATCHES) as batches:
            return list(source), list(batches)


# What the user makes can be cut off before its `with`, and then ends when it is dropped.
MADE_BY_THE_USER = {
    "pool": by_hand,
    "pool on a rank": lambda: by_hand(distributed=True),
    "feeders": feeding,
    "data workers": evaluating(lambda: evalkit.DataWorkers(fetch, strategy="process")),
}
MADE_BY_EVALUATE = {
    "threads": evaluating(strategy="thread", prefetch=1),
    "processes": evaluating(strategy="process"),
    "ranks": evaluating(devices=["cpu"] * 2),
    "as a rank": evaluating(strategy="thread", distributed=True),
}


class Interrupter:
    """A profile function that sends SIGINT at the first place that it has not tried yet."""

    def __init__(self, everywhere):
        self.everywhere, self.tried, self.stack = everywhere, {None}, None

    def __call__(self, frame, event, _):
        begins = event == "call" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]
        if (begins or event == "c_return") and (place := self.place(frame)) not in self.tried:
            self.tried.add(place)
            self.stack = "".join(traceback.format_stack(frame))
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    def place(self, frame):
        ours = frame
        while ours.f_back and not is_ours(ours.f_globals["__name__"]):
            if guards_an_exit(ours):
                return None
            ours = ours.f_back
        if not self.everywhere and _Gate.current and _Gate.current.shut:
            return ours.f_code
        takes_things = frame.f_globals["__name__"] in ("threading", "socket", "tempfile", "weakref")
        inner = frame if self.everywhere or takes_things else ours
        return ours.f_code, ours.f_lasti, inner.f_code, inner.f_lasti

    def run(self, job):
        """Whether there was a place left to try."""
        self.stack, swallowed = None, []
        faulthandler.dump_traceback_later(60, exit=True)
        sys.unraisablehook = lambda unraisable: swallowed.append(unraisable.exc_type)
        try:
            try:
                sys.setprofile(self)
                job()
            finally:
                sys.setprofile(None)
        except KeyboardInterrupt as error:
            self.error = error  # a notebook keeps it, and with it every frame's variables
            return True
        # Python itself drops what a destructor raises.
        assert not self.stack or swallowed == [KeyboardInterrupt], f"lost at\n{self.stack}"
        return bool(self.stack)


def is_ours(module):
    return module.startswith("evalkit.") and module != "evalkit.base.system.interrupts"


def guards_an_exit(frame):
    """A `with` block can be cut before its `__exit__` has begun, whatever that does."""
    return frame.f_code is GUARDED and frame.f_locals["func"].__name__ == "__exit__"


def state():
    gc.collect()
    return {
        "threads": threading.active_count(),
        "descriptors": psutil.Process().num_fds(),
        "workers": len(workers_alive()),
        "profiles": len(Active.recorders),
        "modes": (torch.is_grad_enabled(), MODEL.training),
        "handler": (signal.getsignal(signal.SIGINT), _Gate.current),
    }


def main(everywhere):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("error", evalkit.EvalkitWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    interrupter = Interrupter(everywhere)
    for name, job in (MADE_BY_THE_USER | MADE_BY_EVALUATE).items():
        job()
        if everywhere:
            interrupter.tried = {None}
        before, places = state(), 0
        gc.freeze()
        while interrupter.run(job):
            places += 1
            if name in MADE_BY_THE_USER:
                interrupter.error = None
            assert eventually(lambda: state() == before), (  # noqa: B023
                f"{state()}, and not {before}, after\n{interrupter.stack}"
            )
        print(f"{name}: {places} places", flush=True)
    templates = psutil.Process().children()
    evalkit.shutdown()
    assert not any(template.is_running() for template in templates), "a child is still counted"


if __name__ == "__main__":
    main("--all" in sys.argv)
