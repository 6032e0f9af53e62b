"""The profiler beside other processes, and from the command line."""

import os
import subprocess
import sys
import threading
import time
import zlib

import pytest
from helpers import python, script

from evalkit import profiling
from evalkit.base.system.machine import queued_seconds
from evalkit.pool.strategies.choosing import Meter
from evalkit.workshop.stand_ins import spend


@pytest.fixture
def shared_core():
    """This thread, and those that it starts, share one core with a process that never rests."""
    if not any(queued_seconds().values()):
        pytest.skip("the system does not count waits for a core")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # the rival inherits it
    spin = [sys.executable, "-uc", "print()\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival:
        rival.stdout.readline()
        yield
        rival.kill()
    os.sched_setaffinity(0, cores)


def test_time_without_a_core_is_recorded(shared_core):
    with profiling(auto=False) as profile:
        spend(0.2, "python")
    assert profile._record.queued > 0.05  # at even shares of the core, 0.2


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_waiting_for_a_core_is_not_waiting_for_the_gil(shared_core, holds_the_gil):
    def watch():
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)  # it always wakes late
        meter.watch_gil(threading.main_thread().ident, done)

    meter, done, block = Meter(), threading.Event(), bytes(1 << 26)
    (watcher := threading.Thread(target=watch)).start()
    until = time.thread_time() + 1
    while time.thread_time() < until:
        block.count(1) if holds_the_gil else zlib.crc32(block)
    done.set(), watcher.join()
    assert meter.gil > 0.6 if holds_the_gil else meter.gil < 0.25


def test_validation_code_in_site_packages_is_still_blamed(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    source = """
        import time
        class TagScorer:
            def __init__(self): time.sleep(0.3)
        def validate():
            scorer = TagScorer()
        validate()
    """
    script(site, source, "their_package.py")
    done = python("-m", "evalkit.profile", "-m", "their_package", PYTHONPATH=str(site))
    assert "their_package.py:6 `scorer" in " ".join(done.stdout.split())
