"""Files without a name, and the check that this process can open enough of them."""

import contextlib
import ctypes
import os
import sys
import tempfile
from typing import IO

from evalkit.base.errors import UnavailableError

_CLOSE_ON_EXEC = 1


def nameless_file(append: bool = False) -> IO[bytes]:
    """In memory where that can be had. conda's Python lacks `os.memfd_create`, so libc is asked."""
    mode = "a+b" if append else "r+b"
    if sys.platform == "linux":
        create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
        if create is not None and (descriptor := create(b"evalkit", _CLOSE_ON_EXEC)) >= 0:
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND if append else 0)
            return os.fdopen(descriptor, mode, buffering=0)
    try:
        return tempfile.TemporaryFile(mode, buffering=0)
    except FileNotFoundError as error:
        raise UnavailableError(
            f"The folder for temporary files is missing ({error}). Create it again, or set "
            "tempfile.tempdir to another one."
        ) from None


def require_descriptors(count: int, what: str) -> None:
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise UnavailableError(
                f"Cannot start {what}: this process cannot open {count} more files "
                f"({error.strerror}). Close some, or raise the limit with `ulimit -n`."
            ) from None
