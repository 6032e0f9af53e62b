"""The inside of a child process: takes on its owner's settings, then runs one entry function."""

import contextlib
import faulthandler
import gc
import importlib
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy.random  # noqa: F401  (once in the template, and not in every child)
import psutil

from evalkit.workers import pickling, tensor_file
from evalkit.workers.channel import Channel
from evalkit.workers.failure import Failure
from evalkit.workers.settings import Settings


class Owner:
    """The process that started this one."""

    def __init__(self, channel: Channel, descriptors: list[int]) -> None:
        self._channel = channel
        self.descriptors = descriptors

    def receive(self) -> Any:
        """The owner's next message. If it has hung up, this process ends."""
        try:
            data = self._channel.receive()
        except EOFError:
            _leave(0)
        return pickling.loads(data or b"")

    def reply(self, value: object) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self.tell("reply", value)

    def tell(self, kind: str, value: object) -> None:
        data = pickling.dumps((kind, value))
        try:
            self._channel.send(data)
        except EOFError:
            _leave(0)


class _Forwarder(io.TextIOBase):
    """Sends whole lines to the owner, which prints them where the user is looking."""

    encoding = "utf-8"

    def __init__(self, owner: Owner, stream: str) -> None:
        self._owner, self._stream, self._pid, self._pending = owner, stream, os.getpid(), ""
        self._original = getattr(sys, stream)
        self.buffer = self._original.buffer

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # a DataLoader's worker must keep off our channel
            return self._original.write(text)
        lines, newline, self._pending = (self._pending + text).rpartition("\n")
        if newline:
            self._owner.tell(self._stream, lines + newline)
        return len(text)

    def flush(self) -> None:
        if os.getpid() != self._pid:
            self._original.flush()
        elif self._pending:
            self.write("\n")

    def fileno(self) -> int:
        return self._original.fileno()


def _forward_output(owner: Owner) -> None:
    sys.stdout, sys.stderr = _Forwarder(owner, "stdout"), _Forwarder(owner, "stderr")
    pid, show = os.getpid(), warnings.showwarning

    def forward(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if os.getpid() == pid:
            owner.tell("warning", (str(message), category, filename, lineno))
        else:
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.simplefilter("default")  # the owner's filters decide


def _die_with_parent() -> None:
    parent = psutil.Process(os.getppid())
    while parent.pid != 1 and parent.is_running() and os.getppid() == parent.pid:
        time.sleep(0.25)
    if parent.pid != 1:
        _leave(1)


def _leave(code: int) -> NoReturn:
    if code and sys.platform != "win32":
        # Kill this child's process group, as no parent is left to do so.
        os.killpg(0, signal.SIGKILL)
    os._exit(code)


def main(descriptors: list[int]) -> NoReturn:
    """`descriptors` are the channel, a file for stack dumps, and the entry function's own."""
    gc.enable()
    if sys.platform == "win32":
        channel = Channel(socket.fromshare(sys.stdin.buffer.read()))
    else:
        channel = Channel(socket.socket(fileno=descriptors[0]))
        faulthandler.enable(descriptors[1], all_threads=False)
        faulthandler.register(signal.SIGUSR1, descriptors[1], all_threads=False)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with_parent, name="evalkit watchdog", daemon=True).start()
    owner = Owner(channel, descriptors[2:])
    try:
        settings: Settings = pickle.loads(owner.receive())
        settings.apply()
        if owner.receive():  # whether the last descriptor is a file of tensors
            tensor_file.receive(owner.descriptors.pop())
        _forward_output(owner)
        ForkingPickler.reducer_override = staticmethod(pickling.reduce_received)  # type: ignore[assignment]
        if sys.platform == "linux":  # from 3.14 the default could not find code sent by value
            multiprocessing.set_start_method("fork", force=True)
        module, function = settings.entry
        getattr(importlib.import_module(module), function)(owner)
    except BaseException as error:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        owner.tell("failure", Failure.of(error))
        # Exiting now would fail the other ranks' collectives, and they might be blamed first.
        with contextlib.suppress(EOFError):
            while True:
                channel.receive()
    _leave(0)
