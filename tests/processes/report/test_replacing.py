"""An output replaces only a file of its own kind, and a run without validation replaces none."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, python, script

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"


def cli(*arguments, **options):
    return python("-m", "evalkit.profile", *arguments, **options)


@pytest.mark.parametrize("rest", [["config.yaml"], ["--epochs", "1"], []])
def test_an_output_option_that_is_taken_for_a_flag(tmp_path, rest):
    job = script(tmp_path, "print('ran')", "train.py")
    done = cli("--json", "train.py", *rest, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "ran" in job.read_text()
    assert done.stderr.endswith(" ".join(["--json profile.json train.py", *rest]) + "\n")


def test_the_command_line_checks_before_it_runs_the_script(tmp_path):
    shutil.copy(SAVED, tmp_path / "base.json")
    done = cli("--html", "base.json", script(tmp_path, "print('ran')"), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "is a profile, not a" in done.stderr


@pytest.mark.parametrize(
    ("ending", "code"), [("import torhc", 1), ("os.kill(os.getpid(), 15)", -15)]
)
def test_a_script_that_ends_before_it_validates_keeps_the_saved_profile(tmp_path, ending, code):
    shutil.copy(SAVED, tmp_path / "base.json")
    job = script(tmp_path, f"import os, time\ntime.sleep(0.3)\n{ending}")
    start = "import runpy, evalkit.cli.saving as it; it.SAVE_EVERY = 0.01; "
    start += "runpy.run_module('evalkit.profile', run_name='__main__')"
    done = python("-c", start, "--json", "base.json", "--html", "new.html", job, cwd=tmp_path)
    assert done.returncode == code and "base.json was left as it is" in done.stderr
    assert (tmp_path / "base.json").read_bytes() == SAVED.read_bytes()
    assert (tmp_path / "new.html").exists()


def test_streams_are_written_to(tmp_path):
    arguments = ["--json", "/dev/stdout", "--html", os.devnull, "--show", str(SAVED)]
    assert json.loads(cli(*arguments).stdout.splitlines()[0])["run"]
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as output:
        command = [sys.executable, "-m", "evalkit.profile", *arguments]
        subprocess.run(command, stdout=output, check=True)
    earlier, saved, *report = log.read_text().splitlines()
    assert earlier == "earlier" and json.loads(saved)["run"] and report
