"""Mirrors evalkit's spans into torch.profiler while that is running."""

from typing import Any

from torch.autograd.profiler import record_function

from evalkit.base import torch_private
from evalkit.recording.instrument import Draft, Instrument
from evalkit.timing.labels import LABELS


class ProfilerRanges(Instrument):
    measures = "its phases in torch.profiler"

    def start(self) -> None:
        self._flags, self._enabled = torch_private.profiler_switch()
        self.context.probes.also_brief_spans_while(self._flags, self._enabled)
        self.context.probes.add(self)

    def begin_span(self, code: int) -> Any:
        if not self._flags[self._enabled]:
            return None
        label = LABELS[code]
        return record_function(f"{label.phase} {label.name}".strip()).__enter__()

    def end_span(self, code: int, region: Any, nanoseconds: int) -> None:
        region.__exit__(None, None, None)

    def snapshot(self, draft: Draft) -> None:
        pass
