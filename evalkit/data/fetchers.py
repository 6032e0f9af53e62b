"""The chunks of one data worker, fetched on its thread or in a process of its own."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from evalkit.timing.phases import LOADER_START
from evalkit.workers import pickling
from evalkit.workers.child import Owner
from evalkit.workers.processes import Child, ChildFailed


def on_thread(fetch: Callable[[int], Any], worker: int, workers: int) -> Iterator[Any]:
    """Worker `w` has chunks w, w + workers, ..., which fixes both their order and their seeds."""
    for number in itertools.count(worker, workers):
        if (chunk := fetch(number)) is None:
            return
        yield chunk


def in_process(child: Child, seed: int, worker: int, workers: int) -> Iterator[Any]:
    def fetch(number: int) -> Any:
        child.send(pickling.dumps(number))
        try:
            return child.receive()
        except ChildFailed as failed:
            context = f"{child.name} failed on chunk {number}"
            error = failed.failure.original()
            if error is None:
                raise failed.failure.error(context) from None
            error.add_note(f"{context}:\n{failed.failure.trace}")
            raise error from None  # the same type as on a thread

    with LOADER_START:
        child.send_setup()
        child.send(pickling.dumps(seed + worker))
    yield from on_thread(fetch, worker, workers)


def serve(owner: Owner) -> None:
    fetch, seed = owner.receive(), owner.receive()
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    while True:
        owner.reply(fetch(owner.receive()))
