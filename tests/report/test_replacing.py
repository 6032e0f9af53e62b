"""An output replaces only a file of its own kind, and a run without validation replaces none."""

import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, python, script

from evalkit import InputError, Profile, Result, profiling, timed

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"
RESULT = Result.load(SAVED.with_name("result-1.json"))
PROFILE = Profile.load(SAVED)
WRITERS = [PROFILE.save, PROFILE.to_html, PROFILE.to_trace, RESULT.save, RESULT.to_html]


def cli(*arguments, **options):
    return python("-m", "evalkit.profile", *arguments, **options)


def test_each_output_replaces_its_own_kind_and_no_other(tmp_path):
    for first, second in itertools.product(WRITERS, repeat=2):
        (path := tmp_path / "it").write_bytes(b"")
        first(path)
        before = path.stat().st_ino
        if first is second:
            second(path)
        else:
            with pytest.raises(InputError, match="would overwrite a file that is a"):
                second(path)
        assert (path.stat().st_ino != before) == (first is second)


@pytest.mark.parametrize(
    "content",
    [
        b"print('evalkit-profile')",
        b'{"lr": 0.1, "baseline": {"format": "evalkit-profile"}}',
        b'{"format": ["evalkit-profile"]}',
        b"<!doctype html><title>Notes</title><p><title>evalkit profile</title>",
        b'{"displayTimeUnit": "ms", "traceEvents": []}',
        b"PK\x03\x04\xff\xfe",
        gzip.compress(b"data")[:-3],
    ],
)
def test_nobody_elses_file_is_replaced(tmp_path, content):
    (path := tmp_path / "it").write_bytes(content)
    (link := tmp_path / "link").symlink_to(path)
    for write, name in itertools.product(WRITERS, (path, link)):
        with pytest.raises(InputError, match="Choose another name"):
            write(name)
    assert path.read_bytes() == content


def test_released_and_edited_files_count_as_their_kind(tmp_path):
    edited = json.dumps({"a": 1, **json.loads(SAVED.read_text())}, indent=2).encode("utf-16")
    for content in (SAVED.read_bytes(), edited):
        (path := tmp_path / "it").write_bytes(content)
        PROFILE.save(path)
        assert path.read_bytes() != content


def test_a_run_without_validation_replaces_only_its_like(tmp_path):
    with pytest.raises(RuntimeError), profiling() as failed:
        torch.nn.Linear(2, 2)(torch.ones(3))
    for method in ("save", "to_html", "to_trace"):
        for profile in (failed, failed, PROFILE):
            getattr(profile, method)(path := tmp_path / method)
        before = path.read_bytes()
        with pytest.raises(InputError, match="saw no validation"):
            getattr(failed, method)(path)
        assert path.read_bytes() == before


def test_a_run_that_fails_after_trying_its_model_out_replaces_nothing(tmp_path):
    with pytest.raises(OSError), profiling() as failed, torch.no_grad():
        torch.nn.Linear(2, 2).eval()(torch.ones(1, 2))
        with timed.phase("load"):
            torch.load(tmp_path / "missing.pt")
    with pytest.raises(InputError, match="saw no validation"):
        failed.save(shutil.copy(SAVED, tmp_path / "base.json"))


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
