"""The template process: imports libraries once, then forks a child for each request.

It never runs a torch operation or imports the user's code, so a fork of it inherits no thread
pool, no CUDA context and no stale module.

GPU ranks get a second template, which has imported no metric library, so they can initialise CUDA.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import struct
import sys
import traceback
import warnings
from multiprocessing.connection import wait
from typing import NoReturn

NUMBER = struct.Struct("!q")  # on a child's status socket: its pid, and later its exit code
MAX_REQUEST = 1 << 17


class Template:
    def __init__(self, control: socket.socket, owner: int) -> None:
        self._control, self._owner = control, owner
        self._statuses: dict[int, socket.socket] = {}
        self._woken, self._waker = socket.socketpair()

    def serve(self) -> NoReturn:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            # The owner's own forks hold its sockets open, so their closing cannot be relied on.
            while os.getppid() == self._owner and self._step():
                pass
        finally:
            for pid in self._statuses:
                _kill_group(pid)
            for pid in self._statuses:
                os.waitpid(pid, 0)
            os._exit(0)

    def _step(self) -> bool:
        ready = wait([self._control, self._woken], 0.25)
        if self._woken in ready:
            self._woken.recv(4096)
        if self._control in ready:
            request, descriptors, _, _ = socket.recv_fds(self._control, MAX_REQUEST, 8)
            if not request:
                return False
            _preload(json.loads(request))
            self._fork(socket.socket(fileno=descriptors[0]), descriptors[1:])
        self._reap()
        return True

    def _fork(self, status: socket.socket, descriptors: list[int]) -> None:
        pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                ours = (self._control, self._woken, self._waker, status, *self._statuses.values())
                for connection in ours:
                    connection.close()
                sys.modules["evalkit.workers.child"].main(descriptors)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        self._statuses[pid] = status
        _tell(status, pid)

    def _reap(self) -> None:
        abandoned = wait(self._statuses.values(), 0)  # the owner never writes, so it has hung up
        for pid, status in list(self._statuses.items()):
            if status in abandoned:
                _kill_group(pid)
            # Until it is reaped, its id cannot be reused, so the group is certainly its own.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _kill_group(pid)
                with self._statuses.pop(pid):
                    _tell(status, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _preload(modules: list[str]) -> None:
    for name in modules:
        if name not in sys.modules:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                importlib.import_module(name)  # if it fails, the child will say so
    gc.freeze()  # or each child's first collection would copy every page


def _tell(status: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        status.sendall(NUMBER.pack(number))


def _kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have made its group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def main(descriptors: list[int]) -> NoReturn:
    owner = int(os.environ["EVALKIT_OWNER"])
    gc.disable()  # importing torch makes many objects and no garbage
    importlib.import_module("evalkit.workers.child")
    Template(socket.socket(fileno=descriptors[0]), owner).serve()
