"""Pools, prefetchers, ranks and validators under random kills and interrupts.

Run it with `python tests/soak.py SECONDS`. A round may end in an error that names what was done
to it. It may not give a wrong score, hang, or leave anything behind.
"""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
import threading
import time
from collections import Counter

import psutil
import torch
from helpers import Ordered, Total, eventually, workers_alive

import evalkit

COUNT = 30
METRICS = {"sum": Total(lambda _: time.sleep(0.002)), "order": Ordered()}
EXPECTED = {"sum": sum(range(COUNT)), "order": list(range(COUNT))}


def fetch(number):
    return (torch.full((40_000,), number), 0) if number < COUNT else None


def validating(rng):
    model, batches = torch.nn.Linear(1, 1, bias=False), [(torch.ones(1, 1), 0)] * 3
    options = {"max_pending": rng.choice([1, 3]), "threads": 1}
    with evalkit.BackgroundValidator(model, batches, METRICS, **options) as validator:
        for step in range(6):
            torch.nn.init.constant_(model.weight, step)
            validator.submit(step)
    got = [(it.step, it.metrics["order"], it.weights["weight"].item()) for it in validator.wait()]
    return EXPECTED if got == [(step, [step] * 3, step) for step in range(6)] else got


def job(rng):
    if rng.random() < 0.25:
        return lambda: validating(rng)
    options = rng.choice(
        [{"strategy": "thread"}, {"strategy": "process"}, {"devices": ["cpu"] * 3}]
    )
    batches = [fetch(number) for number in range(COUNT)]
    if "strategy" in options and rng.random() < 0.5:
        batches = evalkit.DataWorkers(fetch, strategy=rng.choice(["thread", "process"]))
    return lambda: (
        evalkit.evaluate(abs, batches, METRICS, prefetch=rng.choice([0, 2]), **options).metrics
    )


def harm(kind, rng):
    if kind == "interrupt":
        os.kill(os.getpid(), signal.SIGINT)
    elif kind == "kill" and (victims := workers_alive()):
        with contextlib.suppress(psutil.Error):
            rng.choice(victims).kill()


def one_round(rng):
    kind, run, running = rng.choice(["nothing", "kill", "interrupt"]), job(rng), [True]

    def on_interrupt(*_):
        if running:
            running.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, on_interrupt)
    timer = threading.Timer(0.005 + rng.random() ** 2 * 0.4, harm, (kind, rng))
    try:
        timer.start()
        scores = run()
        running.clear()
        assert scores == EXPECTED, scores
        return "right score"
    except (KeyboardInterrupt, evalkit.BackgroundError) as error:
        running.clear()
        assert kind == ("interrupt" if isinstance(error, KeyboardInterrupt) else "kill"), error
        return kind
    finally:
        timer.cancel()
        timer.join()


def soak(seconds, seed=0):
    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), len(workers_alive())

    rng, outcomes, handler = random.Random(seed), Counter(), signal.getsignal(signal.SIGINT)
    evalkit.evaluate(abs, [fetch(0)], METRICS, devices="cpu")
    before, deadline = held(), time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
            outcomes[one_round(rng)] += 1
            assert eventually(lambda: all(map(int.__le__, held(), before)), 5), (
                held(),
                before,
                threading.enumerate(),
            )
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGINT, handler)
    return outcomes


if __name__ == "__main__":
    print(dict(soak(float(sys.argv[1]), seed=int(sys.argv[2]) if sys.argv[2:] else 0)))
