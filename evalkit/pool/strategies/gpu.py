"""Metrics run on the accelerator that holds the outputs, queued behind the model's kernels."""

import contextlib
import threading
from collections import deque
from typing import Self

import torch

from evalkit.base.errors import UnavailableError
from evalkit.batches import transfer
from evalkit.batches.cloning import clone
from evalkit.batches.packing import Array, Packed, Uncopyable, pack
from evalkit.metrics.contract import move_to
from evalkit.pool.messages import Batch, MetricFailed, Take
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.scorer import Scorer
from evalkit.pool.strategies.serial import CPU, Serial
from evalkit.pool.strategies.strategy import Deliver, Options
from evalkit.timing.phases import HAND_OVER
from evalkit.workers.threads import Modes


class Gpu(Serial):
    name, position, on_device = "gpu", 3, True

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        super().__init__(metrics, options)
        self._device: torch.device | None = None
        self._caller = 0  # the thread that gives the batches
        self._peeks: deque[tuple[Packed, transfer.Arrival, PartialResult, Deliver]] = deque()

    @classmethod
    def check_available(cls) -> None:
        if transfer.accelerator() is None:
            raise UnavailableError(
                "strategy='gpu' needs an accelerator, and torch finds none on this machine. "
                "Use 'serial', 'thread' or 'process'."
            )

    def _take(self, message: Take) -> None:
        super()._take(message)
        if message.metrics:
            self._move_metrics()

    def _move_metrics(self) -> None:
        with Modes().applied():
            for metric in self._scorer.metrics.values():
                if self._device is not None:
                    move_to(metric, self._device)

    def _moved(self, batch: Batch) -> Batch:
        self._caller = threading.get_ident()
        if self._device is None:
            tensors = transfer.off_host(batch.packed)
            if not tensors:
                raise UnavailableError(
                    "strategy='gpu' scores on the accelerator that holds the outputs, and these "
                    "are on the CPU. Move the model to the accelerator, or use another strategy."
                )
            self._device = tensors[0].device
            self._move_metrics()
        device = self._device
        with HAND_OVER:
            return batch.with_arguments(batch.packed.map(lambda x: _staged(x, device)))

    def _score(self, batch: Batch) -> dict[str, object]:
        assert self._device is not None
        kind = self._device.type
        # The serial reference runs on the CPU, which the model's autocast does not reach.
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        try:
            with torch.autocast(kind, enabled=False) if casts else contextlib.nullcontext():
                return super()._score(batch)
        except MetricFailed as error:
            out_of_memory = isinstance(error.__cause__, torch.OutOfMemoryError)
            if out_of_memory or not self._works_on_the_cpu(error.metric, batch):
                raise
            raise UnavailableError(
                f"The metric {error.metric!r} cannot run on {self._device}, but it can on the CPU. "
                "Use strategy='thread' or 'process' for it."
            ) from error.__cause__

    def _works_on_the_cpu(self, name: str, batch: Batch) -> bool:
        with contextlib.suppress(Exception):
            scorer = Scorer(self.metrics.only([name]).copies())
            scorer.take(Take({}, {}, resets=1))
            packed = batch.packed.map(lambda array: transfer.move_array(array, CPU))
            scorer.score((name,), batch.with_arguments(packed), may_keep=True)
            return True
        return False

    def peek(self, deliver: Deliver) -> None:
        """The state sets out for the host, and `poll` delivers it once it is there."""
        if threading.get_ident() != self._caller:  # another rank's peek, whose thread may wait
            super().peek(deliver)
            return
        states = {}
        with self._lock:
            for name, metric in self._scorer.metrics.items():
                with contextlib.suppress(Uncopyable):
                    states[name] = clone(metric)
            counts = PartialResult(samples=self._samples, batches=self._batches)
        self._peeks.append((*transfer.snapshot_to_host(pack(states)), counts, deliver))
        self.poll()

    def poll(self) -> None:
        super().poll()
        while self._peeks and self._peeks[0][1].is_over:
            packed, _, part, deliver = self._peeks.popleft()
            part.states = packed.unpack()
            for metric in part.states.values():
                move_to(metric, CPU)
            deliver(part)

    def reset(self) -> Self:
        self._device = None
        return super().reset()


def _staged(array: Array, device: torch.device) -> Array:
    """The copy is still under way on return, so it must not read the caller's memory."""
    if isinstance(array, torch.Tensor) and array.is_cpu and device.type == "cuda":
        array = transfer.pinned_like(array).copy_(array)
    return transfer.move_array(array, device)
