"""The logic around devices, where there is no GPU. benchmarks/gpu checks it on a real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from evalkit import AsyncEvaluator, EvalkitWarning
from evalkit.batches import transfer
from evalkit.distributed import mailbox
from evalkit.metrics import Classification
from evalkit.pool.evaluator import pool_of
from evalkit.pool.strategies import process  # noqa: F401  (before a test patches what it imports)
from evalkit.workers import starting


def test_only_a_copy_to_cuda_returns_early():
    class Watched(torch.Tensor):
        def to(self, device, non_blocking):
            return non_blocking

    tensor = torch.ones(1).as_subclass(Watched)
    early = {it: transfer.move_array(tensor, torch.device(it)) for it in ("cpu", "mps", "cuda")}
    assert early == {"cpu": False, "mps": False, "cuda": True}


def test_a_peek_under_gpu_is_delivered_once_the_state_has_arrived(monkeypatch):
    copies, snapshot = SimpleNamespace(query=lambda: False), transfer.snapshot_to_host

    def slowly(packed):
        packed, arrival = snapshot(packed)
        arrival.events.append(copies)  # it has no `synchronize`
        return packed, arrival

    monkeypatch.setattr(transfer, "accelerator", lambda: torch.device("cpu"))
    monkeypatch.setattr(transfer, "off_host", lambda packed: packed.arrays)
    monkeypatch.setattr(transfer, "snapshot_to_host", slowly)
    with AsyncEvaluator({"m": Classification(2)}, strategy="gpu") as pool:
        pool.update(torch.tensor([1]), torch.tensor([1]))
        assert pool.peek().batches == 0
        pool.update(torch.tensor([0]), torch.tensor([1]))
        copies.query = lambda: True
        pool_of(pool).backend.poll()
        first = pool_of(pool).last_snapshot
        assert (first.batches, first.metrics["m"]["accuracy"]) == (1, 1)
        assert pool.compute()["m"]["accuracy"] == 0.5


def test_a_file_store_that_grows_large_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "_MUCH", mailbox.Mailbox.bytes_sent + 1000)
    store = dist.PrefixStore("group", dist.FileStore(str(tmp_path / "store"), 1))
    with pytest.warns(EvalkitWarning, match="FileStore.*tcp://"):
        mailbox.Mailbox(store, "box", 0, 1).put("it", bytes(2000))


def test_on_windows_a_virtual_environments_launcher_is_passed_over(monkeypatch):
    windows = SimpleNamespace(
        **{**vars(sys), "platform": "win32", "prefix": "venv", "_base_executable": "real"}
    )
    monkeypatch.setattr(starting, "sys", windows)
    monkeypatch.setattr(starting.subprocess, "Popen", lambda command, env, **_: (command, env))
    command, environment = starting._interpreter("module", [])
    assert (command[0], environment["__PYVENV_LAUNCHER__"]) == ("real", sys.executable)
