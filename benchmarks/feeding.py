"""`prefetch` and `DataWorkers` beside a bare queue, torchdata and MONAI.

The cost for each batch is over 10,000 ready items. In the speed-ups, loading and the model each
sleep for 10 ms, so they show overlap alone. A sleep releases the GIL, which real work may not.
"""

import itertools
import queue
import statistics
import threading
import time

import torch
from common import listed, race, report
from monai.data import ThreadBuffer
from torchdata.nodes import IterableWrapper, Loader, Prefetcher

import evalkit


def bare_queue(source):
    line, end = queue.Queue(2), object()
    thread = threading.Thread(
        target=lambda: [line.put(item) for item in itertools.chain(source, [end])]
    )
    thread.start()
    while (item := line.get()) is not end:
        yield item
    thread.join()


WAYS = {
    "evalkit": evalkit.prefetch,
    "queue.Queue": bare_queue,
    "torchdata": lambda source: Loader(Prefetcher(IterableWrapper(source), 2)),
    "MONAI": lambda source: ThreadBuffer(source, 2),
}


def consume(batches, seconds=0):
    for _ in batches:
        if seconds:
            time.sleep(seconds)


class Waiting:
    def __iter__(self):
        return (time.sleep(0.01) or number for number in range(60))


def stopping(source):
    with source:
        next(items := iter(source))
        began = time.perf_counter()
    del items
    return time.perf_counter() - began


if __name__ == "__main__":
    items = [(torch.ones(8, 4), torch.ones(8))] * 10_000
    times = race({name: lambda way=way: consume(way(items)) for name, way in WAYS.items()})
    report(
        "Cost for each batch, to a bare queue's",
        times["evalkit"] / times["queue.Queue"],
        most=1.2,
        detail=listed(times, len(items)),
    )

    times = race(
        {
            name: lambda way=way: consume(way(Waiting()), 0.01)
            for name, way in {**WAYS, "none": iter}.items()
        },
        3,
    )
    report(
        "Speed-up with equal, sleeping load and model",
        times["none"] / times["evalkit"],
        least=1.9,
        detail=listed(times),
    )

    def fetch(number):
        return time.sleep(0.01) or number if number < 100 else None

    times = race(
        {f"{n} workers": lambda n=n: consume(evalkit.DataWorkers(fetch, n)) for n in (1, 4)}, 3
    )
    report(
        "4 sleeping fetchers to 1",
        times["1 workers"] / times["4 workers"],
        least=3.7,
        detail=listed(times),
    )

    makers = {
        "prefetch": lambda: evalkit.prefetch(itertools.count()),
        "4 threads": lambda: evalkit.DataWorkers(abs, 4),
        "2 processes": lambda: evalkit.DataWorkers(abs, 2, strategy="process"),
    }
    times = {
        name: statistics.median(stopping(make()) for _ in range(9)) for name, make in makers.items()
    }
    report(
        "Stopping, the slowest kind",
        1000 * max(times.values()),
        " ms",
        most=50,
        detail=listed(times),
    )
