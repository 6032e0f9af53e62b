import weakref

import torch
from helpers import eventually

from evalkit import DataWorkers


def test_stop_frees_the_buffers():
    made = []

    def fetch(number):
        made.append(weakref.ref(chunk := torch.ones(4)))
        return chunk

    source = DataWorkers(fetch).start()
    assert eventually(lambda: len(made) == 6)
    assert source.stop() and all(chunk() is None for chunk in made)
