import atexit
import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import threadpoolctl
import torch

from evalkit.workers.threads import stack_of

STRATEGIES = ("serial", "thread", "process")
BACKGROUND = ("thread", "process")
BIG = 2**15 + 1  # elements: enough for torch to use its thread pool
ROOT = Path(__file__).resolve().parents[1]
TESTS = str(ROOT / "tests")

# On its first use, an older one starts ldconfig, and a unit test may start no process.
threadpoolctl.threadpool_info()


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def threads_since(before):
    """Without those that a library keeps for as long as the process lives."""
    new = set(threading.enumerate()) - before
    return [it for it in new if not type(it).__module__.startswith(("tqdm.", "IPython."))]


def workers_alive():
    """Children of the templates. The templates themselves are allowed to stay."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "evalkit.workers.template" in " ".join(child.cmdline()):
                found += child.children()
            elif "evalkit.workers.child" in " ".join(child.cmdline()):
                found.append(child)
    return [process for process in found if not is_gone(process)]


class Gate:
    """An event that any process can wait for."""

    def __init__(self, path):
        self.path = str(path)

    def open(self):
        Path(self.path).touch()

    def wait(self):
        Path(f"{self.path}.reached").touch()
        assert eventually(lambda: os.path.exists(self.path), 120)

    def reached(self):
        return eventually(lambda: os.path.exists(f"{self.path}.reached"), 60)


class Ordered:
    """Has no merge, and gives what it was fed, in order."""

    def __init__(self, gate=None):
        self.gate, self.seen = gate, []

    def reset(self):
        self.seen = []

    def update(self, output, target=None):
        if self.gate:
            self.gate.wait()
        self.seen.append(output)

    def compute(self):
        return [int(torch.as_tensor(value).reshape(-1)[0]) for value in self.seen]


class Total:
    """Can merge. `hook` sees each batch first."""

    def __init__(self, hook=None):
        self.hook, self.total = hook, 0

    def reset(self):
        self.total = 0

    def update(self, output, target=None):
        if self.hook:
            self.hook(output)
        self.total += int(torch.as_tensor(output).reshape(-1)[0])

    def merge(self, other):
        self.total += other.total

    def compute(self):
        return self.total


def numbered(count):
    return [(torch.tensor([number]), torch.tensor([number])) for number in range(count)]


def python(*arguments, cwd=None, timeout=170, **variables):
    environment = {**os.environ, **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=timeout
    )


def script(folder, source, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def torchrun(job, ranks):
    """The job must call `end_rank` last."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    return python(*launcher, f"--nproc-per-node={ranks}", job, cwd=job.parent, PYTHONPATH=TESTS)


def end_rank():
    """Ends a script that has run gloo collectives: the exit handlers run, and nothing after them.

    gloo's threads free a collective's tensors after it has returned, and abort the process if
    Python is shutting down by then. Under DDP, they outlive `destroy_process_group()`.
    """
    atexit._run_exitfuncs()
    others = set(threading.enumerate()) - {threading.current_thread()}
    assert not [stack for stack in map(stack_of, others) if str(ROOT / "evalkit") in stack]
    sys.stdout.flush()
    os._exit(0)
