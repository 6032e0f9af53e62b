"""Whether a trial gives the baseline's outputs and scores, and if it does not, why."""

import contextlib
import functools
import math
from typing import Any

import torch

from evalkit.base.random_state import fixed_seed
from evalkit.base.text import percent, shortened
from evalkit.batches.packing import copy_on_the_host, pack
from evalkit.batches.padding import named_tensors
from evalkit.changes.change import Alters, Change
from evalkit.changes.eval_mode import working_dtype
from evalkit.changes.settings import planned
from evalkit.data.plans import Plan, indices_in, spread
from evalkit.trials import reasons
from evalkit.trials.agreement import (
    FLOAT32,
    OutputChange,
    Tolerances,
    each_alone,
    rounding_of,
    worst_difference,
)
from evalkit.trials.tolerance import check_names, held_to, largest_change
from evalkit.trials.tuning.runs import Rejected, Runner, Trial

_MOST_BYTES = 256 << 20  # of the outputs that are kept from one run
_FEWEST_ALONE, _MOST_ALONE = 4, 64


class _Kept(list[Any]):
    """Copies of a run's outputs, for as long as there is room."""

    room = _MOST_BYTES

    def __call__(self, inputs: Any, output: Any) -> None:
        if self.room > 0:
            self.room -= (packed := pack((output,))).nbytes
            self.append(packed.map(copy_on_the_host).unpack()[0])


class Checks:
    """On the batches of `plan`."""

    def __init__(self, runner: Runner, plan: Plan, tolerances: Tolerances) -> None:
        self._runner, self._plan, self._tolerances = runner, plan, tolerances
        self._rounding = rounding_of(runner.model, runner.device)
        self._is_in_16_bits = working_dtype(runner.model, runner.device).itemsize < 4
        self._outputs = _Kept()
        with fixed_seed():
            self.reference = runner.run(Trial({}), plan, self._outputs)
        self._scores = self.reference.scores
        if self._scores:
            check_names(tolerances, self._scores)

    def of_regrouping(self, trial: Trial) -> None:
        """Other batches can only agree if each sample's output is its own."""
        if not (self._mixing <= self._rounding or self._is_noise(self._mixing)):
            raise self._rejection(self._mixing, _of_kind(trial, Alters.BATCHES))

    def on_the_sample(self, trial: Trial) -> None:
        samples, regroups = self._runner.samples, Alters.BATCHES in trial.alters
        plan = planned(trial.changes, self._plan, samples.loader)
        change, outputs, batches = OutputChange(True), iter(self._outputs), iter(plan)

        def compare(inputs: Any, output: Any) -> None:
            if regroups:
                self._add_samples(change, next(batches), output)
            elif (reference := next(outputs, self)) is not self:
                change.add(reference, output)

        with fixed_seed():
            scores = self._runner.run(trial, plan, compare).scores
        trial.score_change = largest_change(self._scores, scores)
        if Alters.PRECISION in trial.alters:
            trial.note = _moved(change.size)
        elif not (change.size <= self._rounding or self._is_noise(change.size)):
            raise self._rejection(change.size, [_likeliest_cause(trial)])
        # On a few samples, one prediction that flips moves a score far more than it would on all.
        slack = 3 / len(indices_in(plan)) if Alters.PRECISION in trial.alters else 0.0
        tolerances = {name: it + slack for name, it in self._tolerances.items()}
        self._of_scores(trial, self._scores, scores, tolerances, "")

    def on_the_whole(self, trial: Trial, before: Any, after: Any) -> None:
        self._of_scores(trial, before, after, self._tolerances, " on all the data")

    def _of_scores(
        self, trial: Trial, before: Any, after: Any, tolerances: Tolerances, where: str
    ) -> None:
        cause = _likeliest_cause(trial)
        trial.score_change = largest_change(before, after)
        is_rough = cause.alters is Alters.PRECISION or self._is_in_16_bits
        if is_rough:
            before, after = held_to(tolerances, before), held_to(tolerances, after)
        at_least: Tolerances = {None: max(tolerances.get(None, 0.0), FLOAT32)}
        found = worst_difference(before, after, {**tolerances, **at_least})
        if cause.alters is Alters.PRECISION and not tolerances:
            raise Rejected(f"{trial.note} It needs a tolerance.".strip(), [])
        if found.allowed:
            return
        note = f"{shortened(found.where or 'The score', 60)} is {found.detail}{where}."
        if is_rough:
            why = "That is over the tolerance." if tolerances else "In 16 bits, pass a tolerance."
            raise Rejected(f"{trial.note} {note} {why}".strip(), [])
        if self._is_random:
            raise Rejected(note, trial.changes, reasons.RANDOM)
        with fixed_seed():
            again = self._runner.run(Trial({}), self._plan).scores
        if not (own := worst_difference(self._scores, again, {None: FLOAT32})).allowed:
            raise Rejected(note, trial.changes, reasons.random_metric(own.where))
        regroups = cause.alters is Alters.BATCHES
        fault = reasons.why_scores_differ(found.where, cause.name == "sort_by") if regroups else ""
        raise Rejected(note, [cause], fault)

    def _rejection(self, change: float, blamed: list[Change]) -> Rejected:
        if math.isnan(change):
            return Rejected("The outputs cannot be compared.", blamed, reasons.NOT_COMPARED)
        if self._is_random:
            return Rejected(_moved(change), blamed, reasons.RANDOM)
        if blamed[0].alters is not Alters.BATCHES:
            return Rejected(_moved(change), blamed)
        lengths_vary = self._runner.samples.length is not None
        fault = reasons.why_outputs_differ(self._model_inputs(), lengths_vary)
        return Rejected(_moved(change), blamed, fault)

    @functools.cached_property
    def _alone(self) -> dict[Any, Any]:
        """The outputs of some samples in batches of their own, from short ones to long ones."""
        samples, kept = self._runner.samples, self._plan[: len(self._outputs)]
        indices = sorted(indices_in(kept), key=samples.length_at)
        chosen = spread(indices, min(max(2 * len(self._plan), _FEWEST_ALONE), _MOST_ALONE))

        def outputs(plan: Plan) -> list[Any]:
            with fixed_seed():
                self._runner.run(Trial({}), plan, found := _Kept(), scored=False)
            return found

        return dict(zip(map(repr, chosen), each_alone(outputs, chosen), strict=False))

    def _add_samples(self, change: OutputChange, batch: list[Any], output: Any) -> None:
        for row, key in enumerate(map(repr, batch)):
            if key in self._alone:
                change.add_sample(self._alone[key], output, row, len(batch))

    @functools.cached_property
    def _mixing(self) -> float:
        change = OutputChange(in_any_order=True)
        for batch, output in zip(self._plan, self._outputs, strict=False):
            self._add_samples(change, batch, output)
        return change.size

    def _is_noise(self, change: float) -> bool:
        """Whether kernels that add in any order, as some on a GPU do, explain the rest of it."""
        return change <= self._rounding + 3 * min(self._noise, self._rounding)

    @property
    def _is_random(self) -> bool:
        return self._noise > self._rounding

    @functools.cached_property
    def _noise(self) -> float:
        """How far the baseline's outputs are from its own, under another seed."""
        with fixed_seed(1):
            self._runner.run(Trial({}), self._plan, again := _Kept(), scored=False)
        change = OutputChange()
        for outputs in zip(self._outputs, again, strict=False):
            change.add(*outputs)
        return change.size

    def _model_inputs(self) -> dict[Any, Any]:
        """What the model gets for the batch whose lengths differ the most, by name."""
        found: dict[Any, Any] = {}
        model, length = self._runner.model, self._runner.samples.length_at
        batch = max(self._plan, key=lambda it: max(map(length, it)) - min(map(length, it)))

        def note(*arguments: Any) -> None:
            found.update(found or {path[-1]: it for path, it in named_tensors(arguments)})

        with contextlib.ExitStack() as undo:
            if isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule):
                undo.enter_context(model.register_forward_pre_hook(note, with_kwargs=True))
            self._runner.run(Trial({}), [batch], lambda inputs, _: note(inputs), scored=False)
        return found


def _of_kind(trial: Trial, alters: Alters) -> list[Change]:
    return [it for it in trial.changes if it.alters is alters]


def _likeliest_cause(trial: Trial) -> Change:
    return _of_kind(trial, max(trial.alters))[-1]


def _moved(change: float) -> str:
    return f"The outputs change by {percent(change)}." if change > 0 else ""
