"""The two ways to start a process: fork the template, or run a fresh interpreter."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Protocol

import psutil

from evalkit.base.checks import one_of
from evalkit.base.errors import BackgroundError
from evalkit.base.system.interrupts import Lock, uninterrupted
from evalkit.workers.template import NUMBER

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# glibc raises its thresholds to these values after large allocations. A new process would map and
# fault in every temporary array anew, which slows a NumPy metric by a third.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_BOOT = (
    "import importlib, json, sys; module, sys.path[:], fds = json.loads(sys.argv[1]); "
    "importlib.import_module(module).main(fds)"
)


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def wait(self, timeout: float) -> int | None:
        """The exit code, or None if it is still running after `timeout` seconds."""

    def kill(self) -> None:
        """End it and its descendants, and free what we hold of it."""


def start(
    channel: socket.socket, descriptors: list[int], preload: Iterable[str], for_gpu: bool
) -> Process:
    """Start a child on `channel`. A `for_gpu` one is sure to be able to initialise CUDA."""
    default = "template" if sys.platform == "linux" else "spawn"
    method = os.environ.get("EVALKIT_START_METHOD", default)
    if one_of("EVALKIT_START_METHOD", method, dict.fromkeys([default, "spawn"])) == "spawn":
        return _Spawned(channel, descriptors)
    modules = sorted(name for name in preload if not for_gpu or name.startswith("evalkit."))
    with _lock:
        if for_gpu not in _templates or _templates[for_gpu].process.poll() is not None:
            _templates[for_gpu] = _Template()
        return _templates[for_gpu].fork([channel.fileno(), *descriptors], modules)


def preloaded() -> set[str]:
    """The packages that a new worker would not have to import."""
    template = _templates.get(False)
    return set(template.packages) if template else set()


@uninterrupted()
def shutdown() -> None:
    """End the idle processes that are kept for a fast start. Pools still open keep working.

    On Linux, workers and ranks fork from a process that has imported torch. It stays until you exit
    or call this, and the next start then takes seconds again.
    """
    with _lock:
        for template in _templates.values():
            template.retire()
        _templates.clear()


def _interpreter(
    module: str, descriptors: list[int], **variables: str
) -> "subprocess.Popen[bytes]":
    # The current folder stays off the path, so that no file of the user's shadows a library.
    path = [entry for entry in sys.path if os.path.isabs(entry)]
    path.append(str(Path(__file__).parents[2]))
    environment = {**_MALLOC, **os.environ, **dict.fromkeys(THREAD_VARIABLES, "1"), **variables}
    python = sys.executable
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        # A virtual environment's python.exe starts another process, and a socket can only be
        # shared with a known one. So this does what that launcher does.
        python, environment["__PYVENV_LAUNCHER__"] = sys._base_executable, python
    return subprocess.Popen(
        [python, "-P", "-c", _BOOT, json.dumps([module, path, descriptors])],
        env=environment,
        cwd=Path(sys.executable).anchor,  # the owner's may be deleted, and torch's import needs one
        stdin=subprocess.PIPE if sys.platform == "win32" else subprocess.DEVNULL,
        pass_fds=descriptors,
        # Ctrl-C is for the owner to act on. In a session of their own, Linux would schedule
        # workers as the owner's equals, whatever their priority.
        process_group=None if sys.platform == "win32" else 0,
    )


class _Spawned:
    def __init__(self, channel: socket.socket, descriptors: list[int]) -> None:
        if sys.platform == "win32":
            self._process = _interpreter("evalkit.workers.child", [])
            with self._process.stdin as pipe:
                pipe.write(channel.share(self._process.pid))
        else:
            self._process = _interpreter("evalkit.workers.child", [channel.fileno(), *descriptors])
        self.pid = self._process.pid
        self._killed = False

    def wait(self, timeout: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def kill(self) -> None:
        if not self._killed and sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._killed = True
        self._process.kill()
        self._process.wait()


class _Template:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = _interpreter(
                "evalkit.workers.template",
                [theirs.fileno()],
                EVALKIT_OWNER=str(os.getpid()),
                PYTORCH_NVML_BASED_CUDA_CHECK="1",  # a library's import must not initialise CUDA
            )
        self.packages = {"torch", "numpy", "evalkit"}
        self._children = 0
        self._retired = False

    def fork(self, descriptors: list[int], modules: list[str]) -> "_Forked":
        status, theirs = socket.socketpair()
        with theirs:
            request = [json.dumps(modules).encode()]
            socket.send_fds(self._control, request, [theirs.fileno(), *descriptors])
        self.packages.update(name.partition(".")[0] for name in modules)
        self._children += 1
        return _Forked(status, self)

    def child_ended(self) -> None:
        with _lock:
            self._children -= 1
            if self._retired:
                self.retire()

    def retire(self) -> None:
        self._retired = True
        if not self._children:
            self._control.close()
            self.process.kill()
            self.process.wait()


class _Forked:
    """A child of the template, which tells us its pid and, in the end, its exit code."""

    def __init__(self, status: socket.socket, template: _Template) -> None:
        status.settimeout(None)
        self._status, self._template = status, template
        self._process: psutil.Process | None = None
        self._pid: int | None = None
        self._code: int | None = None
        self._reading = Lock()

    @property
    def pid(self) -> int:
        while self._pid is None and self._code is None:
            self._read(1.0)
        if self._pid is None:
            raise BackgroundError("The process that starts workers has died. Try again.")
        return self._pid

    def _read(self, timeout: float) -> bool:
        with self._reading:
            if self._code is not None or not wait([self._status], timeout):
                return False
            self._take_number()
            return True

    # If Ctrl-C dropped the pid, the exit code would be read as the pid.
    @uninterrupted()
    def _take_number(self) -> None:
        data = self._status.recv(NUMBER.size, socket.MSG_WAITALL)
        if not data:  # the template is gone, and its children end themselves
            self._code = -signal.SIGKILL
        elif self._pid is not None:
            (self._code,) = NUMBER.unpack(data)
        else:
            (self._pid,) = NUMBER.unpack(data)
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(self._pid)

    def wait(self, timeout: float) -> int | None:
        while self._read(timeout):
            pass
        return self._code

    def kill(self) -> None:
        with self._reading:
            if self._status.fileno() < 0:
                return
            self.wait(0)
            if self._process is not None:
                with contextlib.suppress(psutil.Error):
                    self._process.kill()  # psutil checks that the id has not been reused
                self.wait(2.0)
            self._code = -signal.SIGKILL if self._code is None else self._code
            with contextlib.suppress(OSError):  # the template kills one that it has yet to fork
                self._status.shutdown(socket.SHUT_RDWR)
            self._status.close()
        self._template.child_ended()


_templates: dict[bool, _Template] = {}
_lock = Lock()


def _disown() -> None:
    global _lock
    _lock = Lock()
    _inherited.extend(_templates.values())  # kept, as dropping a Popen would try to wait for it
    _templates.clear()


_inherited: list[_Template] = []
atexit.register(shutdown)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
