"""Forks, a shortage of descriptors, deleted folders and restarts."""

import json
import multiprocessing
import socket

import psutil
import pytest
from helpers import BACKGROUND, Total, numbered, python, script
from torch.utils.data import DataLoader

from evalkit import AsyncEvaluator, DataWorkers, InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_a_forked_child_cannot_use_its_parents_pool(strategy):
    def misuse():
        for call in (lambda: pool.update(1), pool.compute, pool.peek, pool.reset):
            with pytest.raises(InputError, match="Create one in the child"):
                call()
        pool.close()

    with AsyncEvaluator({"m": Total()}, strategy=strategy) as pool:
        pool.update(2)
        assert in_a_fork(misuse) == 0
        assert pool.compute() == {"m": 2}


def test_a_forked_child_cannot_use_its_parents_data_workers():
    def misuse():
        with pytest.raises(InputError, match="in the child"):
            list(source)

    with DataWorkers(lambda number: number).start() as source:
        assert in_a_fork(misuse) == 0


def test_a_loaders_workers_do_not_hold_the_shared_memory():
    def holds(process):
        files = (it.path for it in process.memory_maps())
        return any("memfd:evalkit" in path for path in files)

    loader = DataLoader(numbered(2), num_workers=1, persistent_workers=True)
    with AsyncEvaluator({"m": Total()}, strategy="process", workers=1) as pool:
        for batch in loader:
            pool.update(*batch)
        assert holds(psutil.Process())
        assert not holds(psutil.Process(loader._iterator._workers[0].pid))
        assert pool.compute() == {"m": 1}


def test_too_few_descriptors_give_an_error_at_once(tmp_path):
    source = """
        import os, resource, evalkit
        from evalkit.metrics import PerBatch
        starts = [
            lambda: evalkit.launch(lambda rank: 1, devices=["cpu"] * 2),
            lambda: evalkit.evaluate(abs, [(1, 1)], {"m": PerBatch(max)}, strategy="process"),
        ]
        [start() for start in starts]
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        held = []
        try:
            while True: held.append(open(os.devnull))
        except OSError: pass
        for _ in range(50):
            held.pop().close()
            for start in starts:
                try: start(); print("ran")
                except evalkit.UnavailableError as error: print("ulimit" in str(error))
    """
    done = python(script(tmp_path, source))
    assert done.returncode == 0, done.stderr
    outcomes = done.stdout.split()
    assert set(outcomes) == {"True", "ran"} and outcomes[-2:] == ["ran", "ran"]


@pytest.mark.parametrize("method", ["template", "spawn"])
def test_deleted_working_and_temporary_folders_do_no_harm(tmp_path, method):
    source = """
        import os, tempfile, torch, evalkit
        from evalkit.metrics import PerBatch
        tempfile.tempdir = tempfile.mkdtemp(dir=".")
        tempfile.tempdir = os.path.abspath(tempfile.tempdir)
        os.chdir(tempfile.tempdir)
        os.rmdir(tempfile.tempdir)
        with evalkit.profiling() as profile:
            for options in ({"strategy": "process", "workers": 1}, {"devices": ["cpu"]}):
                print(evalkit.evaluate(abs, [(1, 1)], {"m": PerBatch(max)}, **options).metrics)
        try: profile.save("run.json")
        except evalkit.InputError as error: print(error)
    """
    done = python(script(tmp_path, source), cwd=tmp_path, EVALKIT_START_METHOD=method)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("{'m': [1]}\n" * 2) and "has been deleted" in done.stdout


def test_a_thread_ends_at_exit_though_the_wait_for_it_was_interrupted(tmp_path):
    source = """
        import signal, sys, threading, torch, evalkit
        busy, join = threading.Event(), threading.Thread.join
        def slow(output):
            while True:
                torch.rand(100, 100) @ torch.rand(100, 100)
                busy.set()
        def interrupted_once(thread, timeout):
            threading.Thread.join = join
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(1)
            join(thread)
        metrics = {"m": evalkit.metrics.PerBatch(slow)}
        pool = evalkit.AsyncEvaluator(metrics, strategy="thread", workers=1)
        pool.update(torch.ones(10**5))
        busy.wait()
        threading.Thread.join = interrupted_once
        try:
            pool.close(timeout=0.1)
        except KeyboardInterrupt:
            sys.exit(3)
    """
    done = python(script(tmp_path, source))
    assert done.returncode == 3, done.stderr


def test_a_rank_that_waits_for_the_others_leaves_no_thread_at_exit(tmp_path):
    source = """
        import atexit, threading
        atexit.register(lambda: print(threading.active_count()))  # the first to register runs last
        import torch.testing._internal.distributed.fake_pg, torch.distributed as dist, evalkit
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        evalkit.AsyncEvaluator({"m": evalkit.metrics.PerBatch(max)}, distributed=True)
    """
    done = python(script(tmp_path, source), TORCHELASTIC_USE_AGENT_STORE="True")
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr


def test_a_restarted_run_does_not_read_the_earlier_attempts_messages(tmp_path):
    source = """
        import json, os, torch.distributed as dist, evalkit
        from evalkit.metrics import PerBatch
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        dist.init_process_group("fake", store=dist.TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), rank=rank, world_size=2)
        metrics = {"m": PerBatch(max, sum)}
        total = evalkit.evaluate(abs, [(1, 1)] * 3, metrics, distributed=True).metrics["m"]
        if attempt == "0":
            if rank == 1:  # it gets further than rank 0, and fails
                evalkit.AsyncEvaluator(metrics, distributed=True).update(5, 5)
                os._exit(1)
            os.read(os.pipe()[0], 1)
        total += evalkit.evaluate(abs, [(2, 2)] * 3, metrics, distributed=True).metrics["m"]
        open(f"total{rank}", "w").write(json.dumps([attempt, total]))
    """
    # gloo has keys of its own that a restart can trip over, and evalkit needs only the store.
    source = "        import torch.testing._internal.distributed.fake_pg" + source
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    job = [f"--master-port={port}", script(tmp_path, source)]
    done = python("-m", "torch.distributed.run", *options, *job, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [json.loads((tmp_path / f"total{n}").read_text()) for n in (0, 1)] == [["1", 9]] * 2
