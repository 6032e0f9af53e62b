"""Runs a user's function in float32 where its inputs have 16 bits, as autocast runs a loss.

In 16 bits, a sum overflows or stops growing. Each operation is widened as it runs, so a function
that only slices a gigabyte of logits copies nothing, and a loss's own 16-bit weights work too.
"""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evalkit.batches.walking import leaves
from evalkit.metrics.means import losses

_NARROW = (torch.float16, torch.bfloat16)
_LOOKED_AT = 64  # items of each container
# These round nothing: they describe, move or pick the values.
_EXACT = """
    __get__ __set__ __len__ __hash__ __repr__ __reduce_ex__ __deepcopy__ __getitem__ __iter__ size
    dim numel stride element_size data_ptr untyped_storage storage_offset get_device item tolist
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as permute
    transpose swapaxes movedim moveaxis t narrow select split chunk unbind contiguous detach clone
    as_subclass to cpu cuda pin_memory record_stream type float double half bfloat16 long int bool
    resolve_conj resolve_neg argmax argmin argsort
"""
_IS_EXACT = frozenset(_EXACT.split()).__contains__


def is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _NARROW


def holds_narrow(*values: Any) -> bool:
    """It looks into containers, and into the attributes of an object such as a dataclass."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype in _NARROW:
                return True
            continue
        for _, leaf in leaves(value, width=_LOOKED_AT):
            held = leaves((leaf, getattr(leaf, "__dict__", None)), width=_LOOKED_AT)
            if any(is_narrow(it) for _, it in held):
                return True
    return False


def widening(is_needed: bool) -> contextlib.AbstractContextManager[Any]:
    return _Widening() if is_needed else contextlib.nullcontext()


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        kwargs, name = losses.all_keywords(function, kwargs), getattr(function, "__name__", "")
        if _IS_EXACT(name) or name.startswith("is_"):
            return function(*args, **kwargs)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if args and (in_place or kwargs.get("inplace")) else kwargs.get("out")
        # A copy would take the write away, so there the other operands take its type.
        old, new = (
            ((torch.float32,), written.dtype) if is_narrow(written) else (_NARROW, torch.float32)
        )
        return function(
            *_cast(args, old, new), **{k: _cast(v, old, new) for k, v in kwargs.items()}
        )


def _cast(value: Any, old: tuple[torch.dtype, ...], new: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(it, old, new) for it in value)
    return value.to(new) if isinstance(value, torch.Tensor) and value.dtype in old else value
