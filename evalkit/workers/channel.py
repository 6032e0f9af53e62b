"""Whole messages over a local socket pair, with a way to wake whoever is blocked on it."""

import contextlib
import socket
import struct
from multiprocessing.connection import wait

from evalkit.base.system.interrupts import Lock

_LENGTH = struct.Struct("!Q")
_JOIN_BELOW = 1 << 16  # a small message goes in one write, so that its reader wakes once


class Channel:
    """Any thread may send or cancel. One thread at a time receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._socket = connection
        self._sending = Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, data: bytes) -> None:
        """Raises EOFError if the other end is gone, or the channel was cancelled."""
        header = _LENGTH.pack(len(data))
        try:
            with self._sending:
                for part in [header + data] if len(data) < _JOIN_BELOW else [header, data]:
                    self._socket.sendall(part)
        except OSError as error:
            raise EOFError from error

    def receive(self, timeout: float | None = None) -> bytearray | None:
        """The next message, or None if none begins in time. Raises EOFError as `send` does."""
        try:
            if timeout is not None and not wait([self._socket], timeout):
                return None
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            return self._read(length)
        except (OSError, ValueError) as error:  # a closed socket has no descriptor to wait on
            raise EOFError from error

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def cancel(self) -> None:
        """End every call on both ends, now and later."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
