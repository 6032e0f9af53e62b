"""Reading files as people save them, and writing them whole or not at all."""

import bz2
import gzip
import json
import lzma
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.system.outputs import HEAD_BYTES, kind_of, kind_of_edited

StrPath = str | os.PathLike[str]

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LARGEST_OUTPUT = 256 << 20
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def absolute(path: StrPath) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except FileNotFoundError:
        raise InputError(
            f"Cannot find {path}: the working folder has been deleted. Change to another one."
        ) from None


def read_text(path: StrPath, limit: int) -> str:
    """The text of a file of at most `limit` bytes, in UTF-8 or UTF-16, with or without a BOM."""
    source = Path(path).expanduser()
    try:
        with _OPENERS.get(source.suffix, open)(source, "rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise InputError(f"{path} is over the limit of {limit >> 20} MiB. Use a smaller file.")
        return data.decode(json.detect_encoding(data))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is a damaged archive ({error})"
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not UTF-8 text. Unpack the file, or save it as UTF-8."
        ) from None


def _descriptor(path: Path) -> int | None:
    """Of a name such as /dev/stdout, which the shell may have pointed at a regular file."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", str(path))
    return int(numbered[1]) if numbered else _STANDARD_STREAMS.get(str(path))


def is_stream(path: StrPath) -> bool:
    """A pipe, a device or an open descriptor. It is written to, and never replaced."""
    target = absolute(path)
    is_special = target.exists() and not target.is_file() and not target.is_dir()
    return is_special or _descriptor(target) is not None


def holds_data(path: StrPath) -> bool:
    target = absolute(path)
    return not is_stream(target) and target.is_file() and target.stat().st_size > 0


def check_writable(path: StrPath) -> None:
    """Fail now, not after a long run, if `path` cannot be written."""
    target = absolute(path)
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not is_stream(target) and not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only. Create it.")


def check_replaceable(path: StrPath, kind: str) -> None:
    """An output may replace only a file of its own kind."""
    if holds_data(path) and (found := _kind_at(absolute(path))) != kind:
        what = f"a {found}, not a {kind}" if found else f"not a {kind} that evalkit wrote"
        raise InputError(
            f"Writing {path} would overwrite a file that is {what}. Choose another name, or "
            "delete that file first."
        )


def _kind_at(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        return kind_of(head) or kind_of_edited(read_text(path, _LARGEST_OUTPUT).encode())
    except (OSError, InputError):
        return None


def write_atomically(path: StrPath, data: bytes | memoryview) -> None:
    """Afterwards `path` holds either all of `data` or what it held before.

    If `data` is a profile, a result, a page or a trace, it replaces only another of its kind.
    """
    check_writable(path)
    target = absolute(path)
    if is_stream(target):
        descriptor = _descriptor(target)
        with open(descriptor or target, "wb", closefd=not descriptor) as stream:
            stream.write(data)
        return
    if kind := kind_of(bytes(data[:HEAD_BYTES])):
        check_replaceable(path, kind)
    target = target.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        draft.unlink(missing_ok=True)
