"""What the pickles of `pickling` call, in the receiving process."""

import functools
import io
import linecache
import marshal
import sys
from types import CodeType
from typing import Any

import torch

from evalkit.batches.packing import outside_inference


def same(value: Any) -> Any:
    return value


def named(name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


@functools.lru_cache(4096)
def _code(data: bytes) -> CodeType:
    """Code that comes again is the same object, so that torch.compile finds what it compiled."""
    return marshal.loads(data)


def code_object(data: bytes, cell: list[str] | None) -> CodeType:
    """With a notebook cell's source, which no file holds, so that tracebacks can show it."""
    code = _code(data)
    if cell:
        linecache.cache.setdefault(code.co_filename, (0, None, cell, code.co_filename))
    return code


def cached(parameters: dict[str, Any]) -> Any:
    """An `lru_cache` whose function comes later, as that may call the cache itself."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return cache.__wrapped__(*args, **kwargs)

    cache = functools.lru_cache(**parameters)(forward)
    return cache


def wrap(cache: Any, function: Any) -> None:
    cache.__wrapped__ = function


def scripted(data: bytes) -> Any:
    return torch.jit.load(io.BytesIO(data), map_location="cpu")


def module_with(forward: Any) -> torch.nn.Module:
    return type("Exported", (torch.nn.Module,), {"forward": forward})()


def plain_tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    with outside_inference():
        if not data:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def channels_last(tensor: torch.Tensor, memory_format: str) -> torch.Tensor:
    return tensor.contiguous(memory_format=getattr(torch, memory_format))
