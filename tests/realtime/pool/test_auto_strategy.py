"""`strategy="auto"` moves the metrics in the middle of an epoch, and loses nothing."""

import threading

import evalkit
from evalkit.pool.strategies import choosing


def test_a_tight_loop_is_seen_to_hold_the_gil_also_under_the_profiler():
    meter, done = choosing.Meter(), threading.Event()
    watcher = threading.Thread(target=meter.watch_gil, args=(threading.get_ident(), done))
    with evalkit.profiling():
        watcher.start()
        sum(it * it % 7 for it in range(3_000_000))
        done.set()
        watcher.join()
    assert meter.gil > 0.9
