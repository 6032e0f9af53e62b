"""The command that `make gpu` runs. `.ci/run` also runs all of it with only the core installed."""

import shutil

import pytest
from helpers import ROOT, python

BROKEN = """
@listed_in(ALL, how=["raises", "crashes", "lacks a peer", "works"])
def pretend(device, folder, how):
    import importlib, os
    {"raises": lambda: 1 / 0, "crashes": os.abort, "works": lambda: print(device),
     "lacks a peer": lambda: importlib.import_module("no_such_peer")}[how]()
"""


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_on_a_card(tmp_path):
    ran = python(ROOT / "benchmarks" / "gpu", "--out", tmp_path, timeout=540)
    assert ran.returncode == 0, ran.stdout


def test_one_failure_does_not_stop_the_rest(tmp_path):
    folder = shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks") / "gpu"
    with open(folder / "checks.py", "a") as checks:
        checks.write(BROKEN)
    ran = python(folder, "--device", "cpu", "--out", tmp_path, "pretend", cwd=tmp_path)
    rows = [it.split(" | ") for it in (tmp_path / "CPU" / "README.md").read_text().splitlines()]
    assert [it[1] for it in rows[-4:]] == ["failed", "failed", "skipped", "passed"]
    assert ran.returncode == 1 and "ZeroDivisionError" in rows[-4][3]
