"""A job that is too long to wait for, or that the scheduler ends, still gives its profile."""

import contextlib
import re
import signal
import subprocess
import sys

import pytest
from helpers import eventually, python, script

from evalkit import Profile

ENDLESS = """
    import signal, sys, torch
    from torch.utils.data import DataLoader
    {set_up}
    model = torch.nn.Flatten(0)
    with torch.no_grad():
        for step, inputs in enumerate(DataLoader(range(10**9))):
            model(inputs)
            if step == 100:
                print("running", flush=True)
"""
STOPPED = r"Stopped after [\d,]+ of 1,000,000,000 batches, and all would take about"


@contextlib.contextmanager
def running(folder, set_up=""):
    script(folder, ENDLESS.format(set_up=set_up))
    start = "import runpy, evalkit.cli.saving as it; it.SAVE_EVERY = 0.1; "
    start += "runpy.run_module('evalkit.profile', run_name='__main__')"
    command = [sys.executable, "-c", start, "--json", "p.json", "job.py"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "running\n"
            yield job
        finally:
            job.kill()


def test_stop_after_ends_a_script_and_projects_the_total(tmp_path):
    script(tmp_path, ENDLESS.format(set_up=""))
    done = python("-m", "evalkit.profile", "--stop-after", "0.3", "job.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and re.search(STOPPED, done.stdout)


def test_stop_after_ends_a_cell(tmp_path):
    source = f"""
        import textwrap
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "evalkit")
        cell = textwrap.dedent({ENDLESS.format(set_up="")!r})
        shell.run_cell("%%evalkit mine --stop-after 0.3" + cell).raise_error()
        print(shell.user_ns["mine"].verdict)
    """
    done = python(script(tmp_path, source))
    assert done.returncode == 0 and re.search(STOPPED, done.stdout)


@pytest.mark.parametrize(
    ("set_up", "code"),
    [("", -signal.SIGTERM), ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))", 7)],
)
def test_sigterm_gives_the_report_and_reaches_the_script(tmp_path, set_up, code):
    with running(tmp_path, set_up) as job:
        job.terminate()
        report = job.communicate()[0]
    assert job.returncode == code and report.count("Ledger") == 1
    assert re.search(STOPPED, Profile.load(tmp_path / "p.json").verdict)


def test_a_killed_job_leaves_a_recent_profile(tmp_path):
    saved = tmp_path / "p.json"
    with running(tmp_path):
        eventually(lambda: saved.exists() and Profile.load(saved).seconds["predict"] > 0, 40)
    assert Profile.load(saved).seconds["predict"] > 0
