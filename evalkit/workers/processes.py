"""The owner's side of a child process."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from evalkit.base.errors import BackgroundError
from evalkit.base.system.file_descriptors import nameless_file, require_descriptors
from evalkit.workers import pickling, starting
from evalkit.workers.channel import Channel
from evalkit.workers.child import Owner
from evalkit.workers.failure import Failure, clip
from evalkit.workers.settings import Settings

POLL = 0.25  # how often a blocked owner checks that a silent child is alive
NOTHING: Any = object()
# These are imported where they are used, so a pickle does not name them.
_USED_UNNAMED = {"scipy.ndimage", "scipy.spatial", "evalkit.metrics.kernels.compiled"}
_DESCRIPTORS_TO_START = 10  # at the peak, when a template has to be started too


class ChildOutput:
    """Holds children's output until the calling thread shows it, in the cell that is running."""

    def __init__(self) -> None:
        self._pending: deque[tuple[str, Any]] = deque(maxlen=100_000)
        self._shown: dict[Any, Any] = {}

    def add(self, kind: str, value: Any, label: str = "") -> None:
        if label and kind != "warning":
            value = "".join(label + line for line in value.splitlines(keepends=True))
        self._pending.append((kind, value))

    def show(self) -> None:
        while self._pending:
            try:
                kind, value = self._pending.popleft()
            except IndexError:  # another consumer was quicker
                return
            if kind == "warning":
                message, category, file, line = value
                warnings.warn_explicit(message, category, file, line, registry=self._shown)
            else:
                getattr(sys, kind).write(value)


class ChildFailed(Exception):
    """The child's entry function raised."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Child:
    """A process that runs `entry(owner)`. Its first `owner.receive()` gives what is `pickled`."""

    def __init__(
        self,
        name: str,
        entry: Callable[[Owner], None],
        pickled: pickling.Pickled,
        output: ChildOutput,
        *,
        threads: int,
        label: str = "",
        descriptors: Sequence[int] = (),
        for_gpu: bool = False,
    ) -> None:
        self.name = name
        self._output, self._label, self._owner = output, label, os.getpid()
        settings = pickling.dumps(pickle.dumps(Settings.capture(entry, threads)))
        tensors = pickled.tensors.descriptors if pickled.tensors else []
        self._setup = [settings, pickling.dumps(bool(tensors)), pickled.data]
        preload = {entry.__module__, *pickled.libraries, *(_USED_UNNAMED & sys.modules.keys())}
        with contextlib.ExitStack() as undo:
            require_descriptors(_DESCRIPTORS_TO_START, name)
            self._dumps = undo.enter_context(nameless_file(append=True))
            ours, theirs = socket.socketpair()
            undo.callback(ours.close)
            with theirs:
                files = [self._dumps.fileno(), *descriptors, *tensors]
                self._process = starting.start(theirs, files, preload, for_gpu)
            self.channel = Channel(ours)
            undo.pop_all()

    def send_setup(self) -> None:
        """Send the settings and the first message. Start all children first, as this may block."""
        while self._setup:
            self.send(self._setup.pop(0))

    def send(self, data: bytes) -> None:
        with contextlib.suppress(EOFError):  # the next `receive` says why
            self.channel.send(data)

    def receive(self) -> Any:
        """The child's next reply. Raises `ChildFailed`, or `BackgroundError` if it has died."""
        while (reply := self.poll(POLL)) is NOTHING:
            pass
        return reply

    def poll(self, timeout: float) -> Any:
        """Take one message. Returns `NOTHING` unless that is a reply."""
        try:
            data = self.channel.receive(timeout)
            if data is None and self._process.wait(0) is not None:
                # The child has exited. Read any message that it sent just before.
                data = self.channel.receive(0)
                if data is None:
                    raise EOFError
        except EOFError:
            raise self._death() from None
        if data is None:
            return NOTHING
        kind, value = pickling.loads(data)
        if kind == "failure":
            raise ChildFailed(value)
        if kind == "reply":
            return value
        self._output.add(kind, value, self._label)
        return NOTHING

    def _death(self) -> BackgroundError:
        code = self._process.wait(1.0)
        if code is None:
            how = "closed its connection"
        elif code >= 0:
            how = f"exited with code {code} before it had finished"
        else:
            how = f"was killed by signal {-code} ({signal.Signals(-code).name})"
        if code == -9:
            how += ", which is also how the system ends a process when memory runs out"
        return BackgroundError(
            f"{self.name[0].upper()}{self.name[1:]} died: it {how}.\n{self._dumped()}".strip()
        )

    def _dumped(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            self._dumps.seek(0)
            text = self._dumps.read().decode(errors="replace")
            self._dumps.truncate(0)
            return clip(text, 6000)
        return ""

    def stack(self) -> str:
        """Where the child is now, even if that is deep inside native code."""
        if sys.platform == "win32" or self._setup or self._process.wait(0) is not None:
            return ""
        with contextlib.suppress(OSError, ValueError):
            os.kill(self._process.pid, signal.SIGUSR1)
            deadline, size = time.monotonic() + 1, 0
            while time.monotonic() < deadline:
                time.sleep(0.02)
                previous, size = size, os.fstat(self._dumps.fileno()).st_size
                if size and size == previous:
                    break
        return self._dumped()

    def kill(self) -> None:
        """End the child and its descendants, and wake any thread that is blocked on it."""
        if os.getpid() == self._owner:  # not from a fork that inherited this object
            self.channel.cancel()
            self._process.kill()

    def close(self) -> None:
        """Kill it and free its descriptors. No other thread may be using it."""
        self.kill()
        self.channel.close()
        self._dumps.close()
