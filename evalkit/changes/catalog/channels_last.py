import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from evalkit.batches.packing import with_tensors
from evalkit.changes.change import Alters, Call, Change, Code, Job, Seen

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CODE = """\
torch.nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
torch.nn.utils.convert_conv3d_weight_memory_format(model, torch.channels_last_3d)
# They stay so. Before training or saving, run both with torch.contiguous_format."""


class ChannelsLast(Change):
    """Use that memory format for 2D and 3D convolutions.
    Their weights take twice their memory meanwhile.
    """

    name, default, alters, order = "channels_last", False, Alters.ROUNDING, 5
    kind_of_finding = "memory-format"

    @classmethod
    def values(cls, job: Job) -> Iterable[bool]:
        return [True] if _channels_first_weights(job.model) else []

    @classmethod
    def for_a_call(cls, seen: Seen) -> Iterable[Change]:
        return [cls(True)] if _channels_first_weights(seen.model) else []

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        """A convolution follows its weight's format, so the inputs can stay as they are.

        Each weight gets its own memory back, which an optimiser or DDP may have a view of.
        """

        def changed(model: Any, inputs: Any) -> Any:
            try:
                return with_tensors(call(model, inputs), torch.Tensor.contiguous)
            except RuntimeError as error:
                if "view size" in str(error):
                    error.add_note("channels_last=True changes the strides. Use .reshape there.")
                raise

        with contextlib.ExitStack() as undo:
            for weight in _channels_first_weights(model):
                with torch.inference_mode(weight.is_inference()):
                    undo.callback(setattr, weight, "data", weight.data)
                    weight.data = weight.data.contiguous(memory_format=_FORMATS[weight.ndim])
            yield changed

    def for_good(self, device: str) -> str:
        return (
            "Validate a copy of the model after .to(memory_format=torch.channels_last), or "
            "channels_last_3d in 3D. Call .contiguous() on its outputs."
        )

    def code(self, device: str) -> Code:
        return Code(_CODE, "...\n# Give the metrics output.contiguous().")


def _channels_first_weights(model: Any) -> list[nn.Parameter]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [
        weight
        for module in modules
        if isinstance(module, _CONVOLUTIONS)
        for weight in module.parameters(recurse=False)
        if weight.ndim in _FORMATS and not weight.is_contiguous(memory_format=_FORMATS[weight.ndim])
    ]
