"""numba's cache works, in workers and in later runs."""

import os
import shutil

from helpers import ROOT, python

JOB = """
import torch, evalkit
labels = torch.arange(2**17).view(2, -1) % 3
batches, metrics = [(labels, labels)] * 8, {"it": evalkit.metrics.Classification(3)}
print(evalkit.evaluate(abs, batches, metrics, strategy="process", workers=3).metrics["it"]["iou"])
"""


def test_workers_compile_once_and_a_later_run_not_at_all(tmp_path):
    runs = [python("-c", JOB, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in "12"]
    saved = [[it for it in run.stdout.splitlines() if "data saved" in it] for run in runs]
    assert sum("count_labels" in it for it in saved[0]) == 1 and not saved[1]
    assert all(run.stdout.endswith("1.0\n") for run in runs)


def test_it_works_where_no_cache_can_be_written_and_without_numba(tmp_path):
    """A file in the way of each folder stops root too."""
    shutil.copytree(ROOT / "evalkit", tmp_path / "evalkit", ignore=lambda *_: ["__pycache__"])
    (blocked := tmp_path / "evalkit" / "metrics" / "kernels" / "__pycache__").touch()
    serial = JOB.replace(', strategy="process", workers=3', "")
    check = "import sys; print('evalkit.metrics.kernels.compiled' in sys.modules)"
    for start, compiled in (("", True), ("import sys; sys.modules['numba'] = None", False)):
        ran = python("-c", start + serial + check, cwd=tmp_path, XDG_CACHE_HOME=os.fspath(blocked))
        assert ran.stdout.split() == ["1.0", str(compiled)], ran.stderr


DAMAGED = """
import pathlib, random, resource, sys
import numpy as np
from evalkit.metrics.kernels import compiled, jit

def run():
    kernel = jit.kernel(compiled.pairs_below.__wrapped__)
    print(*(kernel(np.array([1, 3], it), np.array([2, 300], it)) for it in ("i4", "i8")))

def flipped(data):
    return data[: len(data) // 8] + bytes(64) + data[len(data) // 8 + 64 :]

run()
folder = pathlib.Path(sys.argv[1])
for pattern in ("*.nbi", "*.nbc"):
    for damage in (lambda it: b"", lambda it: it[:-40], lambda it: random.randbytes(99), flipped):
        for file in folder.rglob(pattern):
            file.write_bytes(damage(file.read_bytes()))
        run()
first, second = folder.rglob("*.nbc")  # each gets the code of the other's signature
ours, theirs = first.read_bytes(), second.read_bytes()
first.write_bytes(theirs), second.write_bytes(ours)
run()
first.unlink(), second.unlink(), second.mkdir()
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # as on a full disk
run()
"""


def test_a_damaged_or_full_cache_changes_nothing(tmp_path):
    ran = python("-c", DAMAGED, str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path))
    assert ran.stdout.splitlines() == ["3 3"] * 11, ran.stderr
