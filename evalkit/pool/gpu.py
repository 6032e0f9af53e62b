"""Metrics run on the accelerator that holds the outputs, queued behind the model's kernels."""

import contextlib

import torch

from evalkit.base.errors import UnavailableError
from evalkit.metrics.contract import move_to
from evalkit.pool.backend import Options
from evalkit.pool.roster import Roster
from evalkit.pool.scorer import Batch, MetricFailed
from evalkit.pool.serial import Serial
from evalkit.timing.phases import HAND_OVER
from evalkit.workers import transfer
from evalkit.workers.packing import Array
from evalkit.workers.threads import Modes

# What torch says when code written for the CPU meets a tensor that is elsewhere.
_CPU_ONLY = ("to numpy", "same device", "expected device", "could not run", "not implemented for")


def require_accelerator() -> None:
    if transfer.accelerator() is None:
        raise UnavailableError(
            "strategy='gpu' needs an accelerator, and torch finds none on this machine. "
            "Use 'serial', 'thread' or 'process'."
        )


class Gpu(Serial):
    def __init__(self, roster: Roster, options: Options) -> None:
        require_accelerator()
        super().__init__(roster, options)
        self._device: torch.device | None = None

    def _placed(self, batch: Batch) -> Batch:
        if self._device is None:
            tensors = transfer.off_host(batch.packed)
            if not tensors:
                raise UnavailableError(
                    "strategy='gpu' scores on the accelerator that holds the outputs, and these "
                    "are on the CPU. Move the model to the accelerator, or use another strategy."
                )
            self._device = tensors[0].device
            with Modes().applied():
                for metric in self._scorer.metrics.values():
                    move_to(metric, self._device)
        device = self._device
        with HAND_OVER:
            return batch._replace(packed=batch.packed.map(lambda x: _staged(x, device)))

    def _score(self, batch: Batch) -> dict[str, object]:
        assert self._device is not None
        kind = self._device.type
        # The serial reference runs on the CPU, which the model's autocast does not reach.
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        try:
            with torch.autocast(kind, enabled=False) if casts else contextlib.nullcontext():
                return super()._score(batch)
        except MetricFailed as error:
            if not any(sign in str(error.__cause__).lower() for sign in _CPU_ONLY):
                raise
            raise UnavailableError(
                f"A metric cannot run on {self._device}: use 'thread' or 'process' for it. "
                + str(error).partition("\n")[0]
            ) from error.__cause__

    def reset(self) -> None:
        super().reset()
        self._device = None


def _staged(array: Array, device: torch.device) -> Array:
    """The copy is still under way on return, so it must not read the caller's memory."""
    if isinstance(array, torch.Tensor) and array.is_cpu and device.type == "cuda":
        array = transfer.pinned_like(array).copy_(array)
    return transfer.move_array(array, device)
