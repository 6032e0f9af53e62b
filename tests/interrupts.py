"""Ctrl-C at each place where Python can deliver it: `python tests/interrupts.py [--all]`.

A job is run once for each place that it passes, and interrupted there. It must end in
KeyboardInterrupt and leave nothing behind. Where Ctrl-C is held back, one place stands for its
whole function, and library code for the line of ours that called it, unless `--all` is given.
"""

import _signal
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
from evalkit.timing.recorder import Active

METRICS, BATCHES, MODEL = {"sum": Total(), "order": Ordered()}, numbered(2), torch.nn.Identity()


def fetch(number):
    return BATCHES[number] if number < len(BATCHES) else None


def evaluating(batches=lambda: BATCHES, **options):
    return lambda: evalkit.evaluate(MODEL, batches(), METRICS, **options)


def by_hand(**options):
    """The user goes on after Ctrl-C, and gets an error or the scores of the same batches."""
    with evalkit.AsyncEvaluator(METRICS, strategy="thread", **options) as pool:
        pool.update(10)
        try:
            with evalkit.prefetch([20]) as batches:
                for batch in batches:
                    pool.update(batch)
                    pool.peek()
        except KeyboardInterrupt:
            try:
                scores = pool.compute()
                assert scores["sum"] == sum(scores["order"]) == [10, 30][pool.peek().batches - 1]
            except evalkit.BackgroundError as error:
                assert "interrupted half-way" in str(error)
            raise
        pool.reset()


JOBS = {
    "by hand": by_hand,
    "by hand as a rank": lambda: by_hand(distributed=True),
    "threads": evaluating(strategy="thread", prefetch=1),
    "processes": evaluating(strategy="process"),
    "data workers": evaluating(lambda: evalkit.DataWorkers(fetch, strategy="process")),
    "ranks": evaluating(devices=["cpu"] * 2),
    "as a rank": evaluating(strategy="thread", distributed=True),
}


class Interrupter:
    """A profile function that sends SIGINT at the first place that it has not tried yet."""

    def __init__(self, everywhere):
        self.everywhere, self.tried, self.stack = everywhere, set(), None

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
            ours = ours.f_back
        handler = _signal.getsignal(_signal.SIGINT)  # the public one would double the test's time
        if not self.everywhere and getattr(handler, "shut", False):
            return ours.f_code
        takes_things = frame.f_globals["__name__"] in ("threading", "socket", "tempfile")
        inner = frame if self.everywhere or takes_things else ours
        return ours.f_code, ours.f_lasti, inner.f_code, inner.f_lasti

    def run(self, job):
        """Whether there was a place left to try."""
        self.stack, swallowed = None, []
        sys.unraisablehook = lambda unraisable: swallowed.append(unraisable.exc_type)
        try:
            try:
                sys.setprofile(self)
                job()
            finally:
                sys.setprofile(None)
        except KeyboardInterrupt:
            return True
        # Python itself drops what a destructor raises.
        assert not self.stack or swallowed == [KeyboardInterrupt], f"lost at\n{self.stack}"
        return bool(self.stack)


def is_ours(module):
    return module.startswith("evalkit.") and module != "evalkit.base.interrupts"


def state():
    gc.collect()
    return {
        "threads": threading.active_count(),
        "descriptors": psutil.Process().num_fds(),
        "workers": len(workers_alive()),
        "profiles": len(Active.recorders),
        "modes": (torch.is_grad_enabled(), MODEL.training),
        "handler": signal.getsignal(signal.SIGINT),
    }


def main(everywhere):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("error", evalkit.EvalkitWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    interrupter = Interrupter(everywhere)
    for name, job in JOBS.items():
        job()
        if everywhere:
            interrupter.tried.clear()
        before, places = state(), 0
        gc.freeze()
        while interrupter.run(job):
            faulthandler.dump_traceback_later(60, exit=True)
            places += 1
            assert eventually(lambda: state() == before), (  # noqa: B023
                f"{state()}, and not {before}, after\n{interrupter.stack}"
            )
        print(f"{name}: {places} places", flush=True)
    templates = psutil.Process().children()
    evalkit.shutdown()
    assert not any(template.is_running() for template in templates), "a child is still counted"


if __name__ == "__main__":
    main("--all" in sys.argv)
