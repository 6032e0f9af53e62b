import os
import resource
import threading

import psutil
import pytest
import torch
from helpers import BACKGROUND, BIG, Total, eventually, numbered, workers_alive

import evalkit
from evalkit import AsyncEvaluator, EvalkitWarning
from evalkit.base.system import machine
from evalkit.metrics import PerBatch


def memory():
    return sum(process.memory_full_info().pss for process in [psutil.Process(), *workers_alive()])


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_the_caller_blocks_at_max_bytes(strategy, gate):
    batch, sent = torch.ones(2_500_000), []
    metrics = {"m": Total(lambda _: gate.wait())}
    with AsyncEvaluator(metrics, strategy=strategy, workers=2, max_bytes=45_000_000) as pool:
        before, peak = memory(), 0

        def loop():
            for number in range(300):
                pool.update(batch)
                sent.append(number)

        caller = threading.Thread(target=loop)
        caller.start()
        assert eventually(lambda: len(sent) == 4)
        caller.join(0.3)
        assert len(sent) == 4
        gate.open()
        while caller.is_alive():
            peak = max(peak, memory())
        assert pool.compute() == {"m": 300}
    assert peak - before < 120e6  # unbounded, it would be 3 GB


def test_many_batches_need_few_descriptors(descriptors):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(256, descriptors() + 40), hard))
    try:
        batches = [(torch.ones(BIG), 0)] * 3000
        assert evalkit.evaluate(abs, batches, {"m": Total()}, strategy="process").metrics == {
            "m": 3000
        }
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("call", ["evalkit.batches.arena.nameless_file", "os.posix_fallocate"])
def test_without_shared_memory_the_score_is_right_with_one_warning(monkeypatch, call):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(call, full)
    batches = [(torch.full((BIG,), number), 0) for number in range(20)]
    with pytest.warns(EvalkitWarning, match="slower route") as warned:
        assert evalkit.evaluate(abs, batches, {"m": Total()}, strategy="process").metrics == {
            "m": 190
        }
    assert len(warned) == 1


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_many_epochs_use_the_same_workers_and_leak_nothing(strategy, descriptors):
    def build():
        built.append(1)
        return {"who": PerBatch(lambda *_: (os.getpid(), threading.get_ident()), set)}

    built, workers, usage = [], set(), []
    with AsyncEvaluator(build, strategy=strategy, workers=2) as pool:
        for epoch in range(200):
            for _ in range(3):
                pool.update(torch.ones(250_000))
            workers |= pool.compute()["who"]
            pool.reset()
            if epoch in (20, 199):
                usage.append((descriptors(), threading.active_count(), memory()))
    assert len(built) == 1 and len(workers) <= 2
    assert usage[0][:2] == usage[1][:2] and usage[1][2] - usage[0][2] < 50e6


@pytest.mark.parametrize("strategy", BACKGROUND)
@pytest.mark.parametrize("limit", ["affinity", "cgroup 1", "cgroup 2"])
def test_workers_and_threads_follow_the_usable_cores(strategy, limit, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda _: set(range(2 if limit == "affinity" else 64))
    )
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    files = {"cgroup 1": {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}}
    (tmp_path / "cpu").mkdir()
    for name, text in {**files, "cgroup 2": {"cpu.max": "200000 100000"}}.get(limit, {}).items():
        (tmp_path / name).write_text(text)
    metrics = {"threads": PerBatch(lambda *_: torch.get_num_threads(), set)}
    result = evalkit.evaluate(abs, numbered(6), metrics, strategy=strategy)
    assert (result.profile._record.scoring.workers, result.metrics["threads"]) == (2, {1})
    assert torch.get_num_threads() == 2
