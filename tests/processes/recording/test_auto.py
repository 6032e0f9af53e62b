"""The profiler beside other processes, and from the command line."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
from helpers import python, script

from evalkit import profiling
from evalkit.base.system.machine import queued_seconds


@pytest.mark.skipif(not any(queued_seconds().values()), reason="the system does not count it")
def test_time_without_a_core_is_recorded():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # the rival inherits it
    try:
        spin = [sys.executable, "-uc", "print()\nwhile True: pass"]
        with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival, contextlib.ExitStack() as end:
            end.callback(rival.kill)
            rival.stdout.readline()
            with profiling(auto=False) as profile:
                until = time.thread_time() + 0.2
                while time.thread_time() < until:
                    pass
    finally:
        os.sched_setaffinity(0, cores)
    assert profile._record.queued > 0.05  # at even shares of the core, 0.2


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
    assert "their_package.py:6 `scorer" in done.stdout
