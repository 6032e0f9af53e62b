"""Ways to run a model faster, each of which leaves it as it was found."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from evalkit.base.errors import InputError, UnavailableError
from evalkit.base.system.machine import cpu_features
from evalkit.batches.packing import Array, is_plain, pack
from evalkit.workers.settings import restoring_switches

SHORT_FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = (*SHORT_FLOATS, "tf32")
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)

Around = Callable[[], contextlib.AbstractContextManager[Any]]


def fast_precisions(device: torch.device) -> list[str]:
    """Those that this device has instructions for."""
    if device.type == "cuda":  # tensor cores came with capability 7, and bf16 and TF32 with 8
        major = torch.cuda.get_device_capability(device)[0]
        return ["tf32", "bf16", "fp16"] if major >= 8 else ["fp16"] * (major == 7)
    return ["bf16"] * ("bf16" in cpu_features()) if device.type == "cpu" else ["fp16"]


def channels_first_weights(model: Any) -> list[nn.Parameter]:
    """The weights of convolutions that channels_last would change."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [
        weight
        for module in modules
        if isinstance(module, _CONVOLUTIONS)
        for weight in module.parameters(recurse=False)
        if weight.ndim in _FORMATS and not weight.is_contiguous(memory_format=_FORMATS[weight.ndim])
    ]


@contextlib.contextmanager
def channels_last(model: Any) -> Iterator[None]:
    """A convolution follows its weight's format, so the inputs can stay as they are.

    Each weight gets its own memory back, which an optimiser or DDP may have a view of.
    """
    with contextlib.ExitStack() as undo:
        for weight in channels_first_weights(model):
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.contiguous(memory_format=_FORMATS[weight.ndim])
        yield


@contextlib.contextmanager
def compiled(model: Any) -> Iterator[None]:
    """`forward` is replaced, so that methods such as `generate` call the compiled one too."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"compile=True needs a torch.nn.Module, not a {type(model).__name__}. "
            "Call torch.compile on it yourself."
        )
    own = vars(model)
    with contextlib.ExitStack() as undo:
        if "forward" in own:
            undo.callback(own.update, forward=own["forward"])
        else:
            undo.callback(own.pop, "forward", None)
        own["forward"] = torch.compile(model.forward)
        yield


@contextlib.contextmanager
def lower_precision(precision: str | None, device: torch.device) -> Iterator[Around]:
    """Gives what to put around each model call. The metrics between the calls are not affected."""
    kind = device.type
    if precision is None:
        yield contextlib.nullcontext
    elif precision == "tf32":
        if kind != "cuda":
            raise UnavailableError(
                f"precision='tf32' needs a CUDA GPU, and the model is on {kind}. Use 'bf16'."
            )
        yield _tf32
    else:
        # This changes nothing, but torch keeps the cast weights while any autocast block is open.
        with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind)):
            try:
                yield lambda: torch.autocast(kind, SHORT_FLOATS[precision])
            finally:
                torch.clear_autocast_cache()


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    with restoring_switches():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        yield


def as_usual(output: Any) -> Any:
    """In float32 and the default memory format, as metrics expect."""

    def usual(array: Array) -> Array:
        if not isinstance(array, torch.Tensor) or not is_plain(array):
            return array
        return (array.float() if array.dtype in SHORT_FLOATS.values() else array).contiguous()

    return pack((output,)).map(usual).unpack()[0]
