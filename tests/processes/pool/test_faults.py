import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
from helpers import (
    BACKGROUND,
    STRATEGIES,
    Ordered,
    Total,
    eventually,
    is_gone,
    numbered,
    python,
    script,
    workers_alive,
)
from unit.pool.test_faults import feed, on, raising

import evalkit
from evalkit import AsyncEvaluator, BackgroundError, EvalkitWarning, InputError
from evalkit.metrics import PerBatch


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failure_in_compute_is_raised_by_compute_and_not_by_peek(strategy):
    metrics = {"fine": Total(), "bad": PerBatch(int, reduce=lambda values: 1 / 0)}
    with AsyncEvaluator(metrics, strategy=strategy) as pool:
        pool.update(torch.tensor(3))
        assert eventually(lambda: pool.peek().metrics == {"fine": 3})
        with pytest.raises(BackgroundError, match="'bad' failed to compute: ZeroDivisionError"):
            pool.compute()


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), r"(?s)SIGSEGV.*in hook"),
    ],
)
def test_a_dead_worker_is_reported_and_reset_brings_a_new_one(die, message):
    with AsyncEvaluator({"m": on(4, die)}, strategy="process", workers=2) as pool:
        with pytest.raises(BackgroundError, match=message) as caught:
            feed(pool)
        assert "It was on batch 4" in str(caught.value)
        pool.reset()
        assert feed(pool, 4) == {"m": 6}


@pytest.mark.parametrize("victim", ["worker", "template"])
def test_a_death_between_batches_is_not_missed(victim):
    with AsyncEvaluator({"m": Total()}, strategy="process", workers=2) as pool:
        assert feed(pool) == {"m": 10}
        worker = workers_alive()[0]
        (worker if victim == "worker" else worker.parent()).kill()
        assert eventually(lambda: is_gone(worker))
        with pytest.raises(BackgroundError, match="died"):
            pool.compute()
        pool.reset()
        assert feed(pool) == {"m": 10}


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_the_loops_error_is_raised_and_the_metrics_is_not_hidden(strategy):
    with pytest.raises(ZeroDivisionError) as caught:
        with AsyncEvaluator({"m": on(0, raising(KeyError))}, strategy=strategy) as pool:
            pool.update(torch.tensor(0))
            assert eventually(lambda: pool._pool.backend.failure is not None)
            _ = 1 / 0
    assert "'m' failed on batch 0" in caught.value.__notes__[0]


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_a_stall_is_reported_with_its_batch_and_stack(strategy, gate):
    def seen(message, *_):
        said.append(str(message))
        if "batch 3" in said[-1]:
            gate.open()

    said = []
    with warnings.catch_warnings(action="always", category=EvalkitWarning):
        warnings.showwarning = seen
        with AsyncEvaluator(
            {"m": on(3, gate.wait)}, strategy=strategy, workers=1, stall_after=0.2
        ) as pool:
            assert feed(pool) == {"m": 10}
    (stall,) = (message for message in said if "worker 0 has been on batch 3" in message)
    assert "in hook" in stall


def test_close_kills_a_stuck_process(gate):
    pool = AsyncEvaluator({"m": Ordered(gate)}, strategy="process")
    pool.update(1)
    assert gate.reached()
    assert pool.close(timeout=0.1) is False
    assert workers_alive() == []
    with pytest.raises(InputError, match="closed"):
        pool.update(1)


@pytest.mark.parametrize("strategy", BACKGROUND)
def test_a_dropped_pool_ends_its_workers(strategy):
    threads = threading.active_count()
    AsyncEvaluator({"m": Total()}, strategy=strategy).update(1)
    assert (threading.active_count(), workers_alive()) == (threads, [])


@pytest.mark.parametrize(
    ("sent", "method"),
    [(signal.SIGINT, "template"), (signal.SIGKILL, "template"), (signal.SIGKILL, "spawn")],
)
def test_all_descendants_end_with_their_owner(tmp_path, sent, method):
    source = """
        import signal, subprocess, time, torch, evalkit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def stuck(output):
            subprocess.Popen(["sleep", "100"])
            print("busy")
            open("busy", "w").close()
            time.sleep(100)
        metrics = {"m": evalkit.metrics.PerBatch(stuck)}
        with evalkit.AsyncEvaluator(metrics, strategy="process", workers=1) as pool:
            pool.update(torch.ones(10**6))
            pool.compute()
    """
    shared_memory = set(os.listdir("/dev/shm"))
    environment = {**os.environ, "EVALKIT_START_METHOD": method}
    command = [sys.executable, script(tmp_path, source)]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL
    ) as owner:
        assert eventually((tmp_path / "busy").exists, 90)
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(sent)
    assert len(descendants) == {"template": 3, "spawn": 2}[method]
    assert eventually(lambda: all(map(is_gone, descendants)), 5)
    assert set(os.listdir("/dev/shm")) <= shared_memory


def test_what_workers_print_and_warn_reaches_the_caller(capsys):
    def chatty(output):
        print("seen", int(output), end="")
        warnings.warn("odd batch", RuntimeWarning, stacklevel=1)

    with pytest.warns(RuntimeWarning, match="odd batch"):
        with AsyncEvaluator({"m": Total(chatty)}, strategy="process") as pool:
            feed(pool, 1)
    assert capsys.readouterr().out == "seen 0\n"


def test_shutdown_ends_idle_processes_and_spares_open_pools():
    with AsyncEvaluator({"m": Total()}, strategy="process") as pool:
        template = workers_alive()[0].parent()
        evalkit.shutdown()
        assert feed(pool) == {"m": 10}
    assert is_gone(template)


def test_the_code_that_the_caller_has_now_is_what_runs(tmp_path):
    source = """
        import importlib, pathlib, evalkit, torch, mine
        def run():
            metrics = {"m": evalkit.metrics.PerBatch(mine.score, sum)}
            result = evalkit.evaluate(abs, [(torch.ones(1), 0)], metrics, strategy="process")
            print(result.metrics["m"])
        run()
        mine.SCALE = 20
        run()
        pathlib.Path("mine.py").write_text("def score(output, target): return 300")
        run()
        importlib.reload(mine)
        run()
    """
    script(tmp_path, "SCALE = 1\ndef score(output, target): return SCALE * int(output)", "mine.py")
    assert python(script(tmp_path, source), cwd=tmp_path).stdout.split() == ["1", "20", "20", "300"]


def test_each_start_carries_the_current_directory_path_and_environment(tmp_path, monkeypatch):
    def surroundings(_):
        return os.getcwd(), os.environ["COLOUR"], __import__("late_module").VALUE

    evalkit.evaluate(abs, numbered(1), {"m": Total()}, strategy="process")
    script(tmp_path, "VALUE = 7", "late_module.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "teal")
    monkeypatch.syspath_prepend(tmp_path)
    with AsyncEvaluator({"m": PerBatch(surroundings)}, strategy="process") as pool:
        pool.update(time.time())
        assert pool.compute() == {"m": [(str(tmp_path), "teal", 7)]}
