"""`faster` with a real allocator, real workers, real ranks and the command line."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
from helpers import ROOT
from programs import Net, Slow, both_ways, identical, images, same, train, used, validate
from torch.utils.data import DataLoader

import evalkit
from evalkit.changes.catalog.keep_memory import KeepMemory

SCRIPT = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 4096), nn.ReLU(), nn.ReLU(), nn.Linear(4096, 1)).eval()
loader = DataLoader(torch.rand(8 * 4096, 8), 4096)
with torch.no_grad():
    outputs = [model(it) for it in loader]
print(sys.argv[1:], torch.get_num_threads(), len(outputs), f"{torch.cat(outputs).mean():.5f}")
"""
with_glibc = pytest.mark.skipif(bool(KeepMemory.why_not_here()), reason="needs glibc's allocator")


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


@with_glibc
def test_the_flag_runs_a_script_with_its_own_arguments_and_threads(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    plain = python("job.py", "--faster", "x", cwd=tmp_path)
    options = ["-m", "evalkit.profile", "--json", "run.json", "--faster"]
    shown = python(*options, "job.py", "--faster", "x", cwd=tmp_path)
    assert shown.startswith(plain) and "MALLOC_MMAP_MAX_" in shown
    saved = json.loads((tmp_path / "run.json").read_text())["run"]
    assert "--faster job.py" in saved["command"] and saved["faster"]["changes"]


def test_the_flag_takes_saved_settings(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    evalkit.Settings(batch_size=1024).save(tmp_path / "fast.json")
    for words in (["--faster", "fast.json"], ["--faster=fast.json"]):
        assert (
            " 32 " in python("-m", "evalkit.profile", *words, "job.py", cwd=tmp_path).split("\n")[0]
        )


@with_glibc
@pytest.mark.parametrize("free", [None, 100 << 20])
def test_kept_memory_spares_page_faults_is_bounded_and_goes_back(tmp_path, free):
    script = f"""
        import resource, psutil, torch
        from evalkit.changes.catalog import keep_memory

        def faults(run):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            run(lambda: torch.ones(1 << 24).sum())
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        def held():
            return (psutil.Process().memory_info().rss - start) >> 20

        if {free}:
            keep_memory.free_memory = lambda: {free}
        plain = faults(lambda call: call())
        start, heap = psutil.Process().memory_info().rss, keep_memory.Heap()
        kept, during = min(faults(heap.run) for _ in range(20)), held()
        heap.close()
        print(heap.is_full, heap.is_full or (kept < plain / 10 and during > 32), held() < 32)
    """
    found = python("-c", textwrap.dedent(script), cwd=tmp_path).split()
    assert found == [str(bool(free)), "True", "True"]


@pytest.fixture
def any_loader_is_slow(monkeypatch):
    monkeypatch.setattr("evalkit.trials.faster.loaders._WORTH_KEEPING", 0)
    monkeypatch.setattr("evalkit.trials.faster.keep_batches._SLOW", 0)
    monkeypatch.setattr("evalkit.trials.faster.keep_batches._DEAREST", 100)


@pytest.mark.usefixtures("any_loader_is_slow")
@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize("is_random", [False, True])
def test_batches_from_workers_are_kept_only_if_a_second_pass_repeats_them(persists, is_random):
    def build():
        data = Slow(16, lambda _, image: image + (is_random and torch.rand(1) < 0.2))
        model, loader = Net(), DataLoader(data, 2, num_workers=1, persistent_workers=persists)

        def evaluate():
            with torch.no_grad():
                return [model.eval()(it) for it, _ in loader]

        return lambda: train(model, images(32, shuffle=True), evaluate, 4)

    plain, changed, run = both_ways(build)
    same(plain[0], changed[0]), identical(plain[1], changed[1])
    assert ("keep_batches" in used(run)) != is_random


@pytest.mark.usefixtures("any_loader_is_slow")
@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_lasting_workers_that_start_again_draw_their_seed(is_rebuilt):
    def build():
        model, data = Net(), Slow(16)
        loaders = [DataLoader(data, 2, num_workers=1, persistent_workers=True) for _ in range(2)]

        def stage(loader):
            loader._iterator = None  # as Lightning leaves it after `fit`
            return train(model, images(32, shuffle=True), lambda: validate(model, loader), 3)

        return lambda: [stage(loaders[0]), stage(loaders[is_rebuilt])]

    plain, changed, run = both_ways(build)
    identical(plain, changed)
    assert "keep_batches" in used(run)


def test_other_batches_leave_the_seeds_of_lasting_workers_alone():
    def build():
        model, loader = Net(), images(20, 2, num_workers=1, persistent_workers=True)

        def evaluate():
            with torch.no_grad():
                return torch.cat([model.eval()(it) for it, _ in loader])

        return lambda: train(model, images(32, shuffle=True), evaluate)

    plain, changed, run = both_ways(build, evalkit.Settings(batch_size=8))
    same(plain[0], changed[0]), identical(plain[1], changed[1])
    assert "batch_size" in used(run)


RANKS = """
import contextlib, sys
import torch, torch.distributed as dist
import evalkit, helpers, programs
from evalkit.base import clock
from evalkit.trials.faster import ledger

dist.init_process_group("gloo")
rank, clock.now = dist.get_rank(), programs.NOW.get
ledger._RISKED = 100 * (1 - rank)  # so the ranks decide differently

def gathers(net, images):
    output = net.work(images)
    dist.all_reduce(output)
    return output

def build():
    model = torch.nn.parallel.DistributedDataParallel(programs.Net())
    other, data = programs.Net(gathers), programs.images(320)

    def evaluate():
        return programs.validate(model, data), programs.validate(other, data)

    return lambda: programs.train(model, programs.images(32), evaluate)

plain, changed, run = programs.both_ways(build, evalkit.Settings(batch_size=64), seed=rank)
programs.same(plain[0], changed[0]), programs.identical(plain[1], changed[1])
assert ("split" in programs.used(run)) or rank, run
assert "sends something" in programs.notes(run) and "skip a collective" in programs.notes(run)
helpers.end_rank()
"""


def test_ranks_decide_alone_and_no_collective_is_added_or_skipped(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(RANKS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python("-m", "torch.distributed.run", *launch, "job.py", cwd=tmp_path)
