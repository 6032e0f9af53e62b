import contextlib
import os

import torch
from helpers import Total, numbered

import evalkit
from evalkit import AsyncEvaluator
from evalkit.batches.arena import Arena


def test_a_batch_over_max_bytes_passes_alone(background):
    with AsyncEvaluator({"m": Total()}, strategy=background, max_bytes=1000) as pool:
        for size in (10, 10**6, 10**6, 10):
            pool.update(torch.ones(size))
        assert pool.compute() == {"m": 4}


def test_batches_stay_off_the_disk_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with contextlib.closing(Arena(1 << 20)) as arena:
        assert os.readlink(f"/proc/self/fd/{arena.descriptor}").startswith("/memfd:evalkit")
        assert not os.get_inheritable(arena.descriptor)


def test_closed_pools_leave_no_descriptors(background, descriptors):
    counts = []
    for _ in range(4):
        evalkit.evaluate(abs, numbered(2), {"m": Total()}, strategy=background)
        counts.append(descriptors())
    assert counts[-1] <= counts[0]
