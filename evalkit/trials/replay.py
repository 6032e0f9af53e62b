"""Replays kept model calls with the changes that the findings advise, to measure those."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.text import shortened
from evalkit.batches.packing import copy_array
from evalkit.changes import speed_ups
from evalkit.changes.eval_mode import device_of, on_device, restoring, set_eval_mode
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding
from evalkit.diagnosis.ranking import findings_of
from evalkit.timing.labels import printable
from evalkit.timing.record import ModelCalls, Record, Trial
from evalkit.trials import rows as regrouping
from evalkit.trials.kept_calls import KeptCalls, SiteCalls
from evalkit.trials.outputs import Outputs
from evalkit.trials.rows import Call
from evalkit.workers.failure import describe

KINDS = ("padding", "small-batches", "precision", "memory-format", "gradients")
_RUN_SECONDS = 1.0  # about what the calls of one replay may take
_TRIAL_SECONDS = 4.0  # after which a trial starts no further pair of replays
_PAIRS = 5


class _Side(NamedTuple):
    """One of the two ways that a trial compares."""

    calls: list[Call]
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def trials_for(record: Record, kept: KeptCalls) -> Iterator[Trial]:
    """For the place that the model spends the most time being called from."""
    findings = [it for it in findings_of(Analysis(record)) if it.kind in KINDS]
    busiest = max(record.model_calls, key=lambda it: it.seconds, default=None)
    sites = (it for site, it in kept.sites.items() if busiest and site.stack == busiest.stack)
    if (site := next(sites, None)) is None or busiest is None:
        return
    for finding in findings:
        if reason := site.left_alone or _too_few(site):
            yield Trial(finding.kind, note=reason)
            continue
        try:
            yield _Replay(site, busiest).trial(finding)
        except Exception as error:
            failure = printable(shortened(describe(error).splitlines()[0], 200))
            yield Trial(finding.kind, note=f"the replay failed with {failure}")


def _too_few(site: SiteCalls) -> str:
    if site.watched < 2:
        return "one call does not show whether it keeps state"
    return "" if site.calls else "its inputs are too large to keep"


class _Replay:
    def __init__(self, site: SiteCalls, summary: ModelCalls) -> None:
        self._site, self._summary = site, summary
        self._device = device_of(site.model) or torch.device("cpu")
        self._all = regrouping.as_given(site.calls)
        self._count = max(1, int(_RUN_SECONDS * summary.calls / summary.seconds))

    def trial(self, finding: Finding) -> Trial:
        with contextlib.ExitStack() as modes:
            modes.enter_context(on_device(self._device))
            modes.enter_context(restoring(self._site.model, self._device))
            modes.enter_context(warnings.catch_warnings(action="ignore"))
            for kind, dtype in self._site.autocasts.items():
                modes.enter_context(torch.autocast(kind, dtype))
            set_eval_mode(self._site.model)
            speedup, change = self._compare(*self._sides(finding))
        if finding.kind == "padding":  # it was measured for each token
            speedup /= finding.evidence["tokens_left"]
        return Trial(finding.kind, speedup, change if math.isfinite(change) else None)

    def _sides(self, finding: Finding) -> tuple[_Side, _Side]:
        calls, model = self._all[: self._count], self._site.model
        if finding.kind == "padding":
            if (both := regrouping.sorted_by_length(self._all)) is None:
                raise ValueError("The padding of these inputs cannot be changed.")
            return _Side(both[0][: self._count]), _Side(_spread(both[1], 2 * self._count))
        if finding.kind == "small-batches":
            size = finding.evidence["advised_size"]
            return _Side(calls), _Side([regrouping.repeated(calls[0], size)])
        if finding.kind == "gradients":
            return _Side(calls, torch.enable_grad), _Side(calls)
        if finding.kind == "memory-format":
            return _Side(calls), _Side(calls, lambda: speed_ups.channels_last(model))
        dtype = speed_ups.SHORT_FLOATS[finding.evidence["precision"]]
        return _Side(calls), _Side(calls, lambda: torch.autocast(self._device.type, dtype))

    def _compare(self, before: _Side, after: _Side) -> tuple[float, float]:
        """How much faster each unit of work is, and how the outputs change."""
        wanted = [row for call in before.calls for row in call.rows]
        old, new, gains = Outputs(wanted), Outputs(wanted), list[float]()
        self._run(after, new)
        first, began = self._run(before, old), perf_counter()
        while len(gains) < _PAIRS and (not gains or perf_counter() - began < _TRIAL_SECONDS):
            # The program has warmed up the first side.
            gains.append((self._run(before) if gains else first) / self._run(after))
        return statistics.median(gains), new.change_from(old)

    def _run(self, side: _Side, outputs: Outputs | None = None) -> float:
        """Seconds for each unit of work. The model may write to its inputs, so they are copied."""
        seconds = 0.0
        with side.around():
            for call in side.calls:
                args, kwargs = call.arguments.map(copy_array).unpack()
                began = self._now()
                output = self._site.model(*args, **kwargs)
                seconds += self._now() - began
                if outputs is not None:
                    outputs.add(call.rows, call.arguments.unpack(), output)
                del output
        return seconds / sum(call.work for call in side.calls)

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return perf_counter()


def _spread(calls: list[Call], count: int) -> list[Call]:
    """About that many, at even steps through the work."""
    ends = np.cumsum([call.work for call in calls])
    steps = (np.arange(count) + 0.5) / count * ends[-1]
    return (
        calls if count >= len(calls) else [calls[at] for at in np.unique(ends.searchsorted(steps))]
    )
