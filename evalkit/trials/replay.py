"""Replays kept model calls with the changes that the findings advise, to measure those."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from evalkit.base import clock
from evalkit.base.random_state import fixed_seed
from evalkit.base.text import shortened
from evalkit.batches.packing import copy_array, pack
from evalkit.changes.change import Alters, Change, change_named
from evalkit.changes.eval_mode import autocasting, device_of, on_device, restoring, set_eval_mode
from evalkit.changes.settings import applied
from evalkit.changes.state import SavedState
from evalkit.data.plans import Plan, indices_in, spread
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, change_in
from evalkit.diagnosis.ranking import findings_of
from evalkit.timing.labels import printable
from evalkit.timing.record import ModelCalls, Record, Trial
from evalkit.trials import reasons
from evalkit.trials.agreement import OutputChange, each_alone, pooling_change, rounding_of
from evalkit.trials.kept_calls import KeptCalls, SiteCalls
from evalkit.trials.race import race
from evalkit.trials.rows import Rows
from evalkit.workers.failure import describe

_RUN_SECONDS = 1.0  # about what the calls of one replay may take
_RACE_SECONDS = 5.0
_ALONE = 8  # rows that also run in batches of their own


def trials_for(record: Record, kept: KeptCalls) -> Iterator[Trial]:
    """For the place that the model spends the most time being called from."""
    busiest = max(record.model_calls, key=lambda it: it.seconds, default=None)
    sites = (it for site, it in kept.sites.items() if busiest and site.stack == busiest.stack)
    if (site := next(sites, None)) is None or busiest is None:
        return
    run = Analysis(record)
    for finding in filter(change_in, findings_of(run)):
        if site.left_alone or not site.calls:
            yield Trial(finding.kind, note=site.left_alone or "its inputs are too large to keep")
            continue
        try:
            yield _Replay(site, busiest, run.batch_size).trial(finding)
        except Exception as error:
            failure = printable(shortened(describe(error).splitlines()[0], 200))
            yield Trial(finding.kind, note=f"the replay failed with {failure}")


class _Replay:
    def __init__(self, site: SiteCalls, summary: ModelCalls, batch_size: float) -> None:
        self._site, self._rows = site, Rows(site.calls)
        self._rows_are_samples = math.isclose(summary.rows / summary.calls, batch_size, rel_tol=0.1)
        self._device = device_of(site.model) or torch.device("cpu")
        self._plan = self._some_of(self._rows.plan, _RUN_SECONDS * summary.calls / summary.seconds)

    def trial(self, finding: Finding) -> Trial:
        name, value = change_in(finding) or ("", None)
        sorts, model = name == "sort_by", self._site.model
        change = change_named(name, (lambda row: row.length) if sorts else value)
        with contextlib.ExitStack() as modes:
            modes.enter_context(SavedState(model))
            modes.enter_context(on_device(self._device))
            modes.enter_context(restoring(model, self._device))
            modes.enter_context(torch.set_grad_enabled(self._site.with_grad))
            modes.enter_context(autocasting(self._site.autocasts))
            modes.enter_context(warnings.catch_warnings(action="ignore"))
            set_eval_mode(model)
            moved, note = self._output_change(change)  # which also warms both ways up
            # As in time-first sequences, graphs, or a list of images.
            if (note or name == "batch_size") and not self._rows_are_samples:
                return Trial(finding.kind, note="the first axis of its input is not the samples")
            plan = self._planned(change)
            speedup = self._speedup(change, plan)
        if sorts:
            here = self._width(plan) / self._width(self._plan)
            overall = finding.evidence["tokens_left"]
            if 1 - here >= (1 - overall) / 2:  # these calls show at least half of the saving
                speedup = 1 / _time_left(1 / speedup, here, overall)
            elif not moved:
                return Trial(finding.kind, note="its first calls have too little padding")
        return Trial(finding.kind, speedup, None if math.isnan(moved) else moved, note)

    def _some_of(self, plan: Plan, count: float) -> Plan:
        return spread(sorted(plan, key=self._rows.tokens), max(int(count), 2))

    def _planned(self, change: Change) -> Plan:
        whole = change.on_plan(self._rows.plan, self._rows)
        return self._some_of(whole, len(whole) * len(self._plan) / len(self._rows.plan))

    def _width(self, plan: Plan) -> float:
        """The tokens for each row, with their padding."""
        return sum(map(self._rows.tokens, plan)) / sum(map(len, plan))

    def _speedup(self, change: Change, plan: Plan) -> float:
        def rate(plan: Plan, *changes: Change) -> float:
            return sum(took for took, _ in self._run(plan, changes)) / sum(map(len, plan))

        return race(lambda: rate(self._plan), lambda: rate(plan, change), _RACE_SECONDS).ratio

    def _output_change(self, change: Change) -> tuple[float, str]:
        """0 if the outputs agree, and NaN if they cannot be compared. Then the cause, if known."""
        found, rows = OutputChange(), self._rows
        if change.alters is Alters.BATCHES:
            return self._change_in([*self._plan, *change.on_plan(self._plan, rows)])
        for batch in self._plan:
            found.add(*(self._output(batch, it) for it in ((), [change])))
        is_rounding = change.alters is not Alters.PRECISION and found.size <= self._rounding
        return 0.0 if is_rounding else found.size, ""

    def _change_in(self, batches: Plan) -> tuple[float, str]:
        """The same, for some rows in those batches, against each row alone."""
        found, rows = OutputChange(), self._rows
        chosen = spread(sorted(indices_in(self._plan), key=lambda it: rows[it].length), _ALONE)
        alone = dict(zip(chosen, each_alone(self._outputs, chosen), strict=True))
        found.add_twice(alone[chosen[0]], self._output(chosen[:1] * 2, ()))
        for batch in batches:
            if members := [(row, it) for row, it in enumerate(batch) if it in alone]:
                output = self._output(batch, ())
                for row, index in members:
                    found.add_sample(alone[index], output, row, len(batch))
        if math.isnan(found.size):
            return found.size, ""
        if found.size > self._rounding:
            worst = max(batches, key=lambda it: (rows.is_padded(it), rows.tokens(it) / len(it)))
            inputs = rows.collated(worst).unpack()
            return found.size, reasons.why_outputs_differ(inputs, rows.is_padded(worst))
        ends = [chosen[0], chosen[-1]]
        pooled = pooling_change(alone[ends[0]], alone[ends[1]], self._output(ends, ()))
        return (0.0, "") if pooled <= self._rounding else (pooled, reasons.ONLY_THE_LOSS)

    @property
    def _rounding(self) -> float:
        """Under the autocast that is now on."""
        return rounding_of(self._site.model, self._device)

    def _outputs(self, plan: Plan) -> list[Any]:
        return [self._output(batch, ()) for batch in plan]

    def _output(self, batch: list[int], changes: Sequence[Change]) -> Any:
        with fixed_seed():
            ((_, output),) = self._run([batch], changes)
        return pack((output,)).map(copy_array).unpack()[0]

    def _run(self, plan: Plan, changes: Sequence[Change]) -> Iterator[tuple[float, Any]]:
        """Each call's seconds and output. The model may write to its inputs, so they are copied."""
        model = self._site.model
        with applied(changes, model, self._device, _call) as call:
            for batch in plan:
                inputs = self._rows.collated(batch).map(copy_array).unpack()
                began, output = self._now(), call(model, inputs)
                yield self._now() - began, output

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return clock.now()


def _time_left(time: float, tokens: float, overall: float) -> float:
    """The share of the time that is left when all of the data is sorted.

    Sorting the replayed calls left the shares `time` and `tokens`. Sorting all leaves `overall` of
    the tokens, and saves only the time that was seen to depend on them.
    """
    if time <= tokens:
        return time * overall / tokens
    return 1 - (1 - time) * (1 - overall) / (1 - tokens)


def _call(model: Any, inputs: Any) -> Any:
    args, kwargs = inputs
    return model(*args, **kwargs)
