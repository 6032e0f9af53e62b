"""Whether a trial gave the baseline's outputs and scores, and if it did not, why."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from evalkit.base.random_state import fixed_seed
from evalkit.base.scores import numbers
from evalkit.base.text import percent, shortened
from evalkit.changes.eval_mode import current_autocasts
from evalkit.changes.speed_ups import SHORT_FLOATS
from evalkit.trials.agreement import FLOAT32, worst_difference
from evalkit.trials.tuning.mixing import Mixing
from evalkit.trials.tuning.trials import Changes, Runner, Trial
from evalkit.trials.views.tuning import ROUNDING

_BATCHING = {"batch_size", "sort_by"}


class Outcome(NamedTuple):
    may_keep: bool
    note: str = ""
    fault: str = ""  # in the user's code, with its fix


class Checks:
    def __init__(self, runner: Runner, baseline: Trial, tolerance: float | None) -> None:
        self._runner, self._baseline, self._tolerance = runner, baseline, tolerance
        weights = runner.model.parameters() if isinstance(runner.model, torch.nn.Module) else ()
        short = any(weight.dtype in SHORT_FLOATS.values() for weight in weights)
        self.in_short_floats = short or bool(current_autocasts())
        self.is_blind = False  # to what other batches do to the outputs
        # What another order of additions explains. On a GPU, convolutions use TF32 by default.
        self._rounding = 5e-2 if self.in_short_floats else 1e-4 if runner.is_on_cpu else 5e-3

    def of(self, trial: Trial, new: Changes, before: Trial) -> Outcome:
        """Against one that scored the same samples. `new` is what it changes from the best."""
        tolerance = self._tolerance
        assert trial.outputs is not None and before.outputs is not None
        moved = trial.outputs.change_from(before.outputs)
        if trial.changes.keys() & _BATCHING and "precision" not in trial.changes:
            moved = self._in_any_layout(moved)
            self.is_blind |= math.isnan(moved)
        trial.score_change = max(_relative_changes(before.scores, trial.scores), default=math.nan)
        scores = worst_difference(
            before.scores, trial.scores, {None: max(tolerance or 0, ROUNDING)}
        )
        # Counts and curves are bound to move with the precision, so only the scores are held to it.
        change = trial.score_change
        tolerated = tolerance is not None and (
            scores.allowed if math.isnan(change) else change <= tolerance
        )
        outputs = f"The outputs change by {percent(moved)}." if moved > 0 else ""
        if "precision" in trial.changes:
            why = "It needs a tolerance." if tolerance is None else "That is over the tolerance."
            return Outcome(tolerated, f"{outputs} {why * (not tolerated)}".strip())
        if moved > self._rounding:
            return Outcome(False, outputs, self._why_outputs_differ(new))
        if scores.allowed or (tolerated and self.in_short_floats):
            return Outcome(True)
        note = f"{shortened(scores.where or 'The score', 60)} is {scores.detail}."
        if self.in_short_floats:
            return Outcome(False, f"{note} In 16 bits, rounding can do that. It needs a tolerance.")
        return Outcome(False, note, self._why_scores_differ(new, scores.where, math.isnan(moved)))

    @functools.cached_property
    def _mixing(self) -> Mixing:
        return Mixing(self._runner)

    @functools.cached_property
    def _is_reordered(self) -> bool:
        return self._mixing.only_reorders(self._rounding)

    def _in_any_layout(self, moved: float) -> float:
        """The change in the outputs, also if they have no rows, or the collate function sorts."""
        if math.isnan(moved):
            return self._mixing.change_anywhere
        return 0.0 if moved > self._rounding and self._is_reordered else moved

    def _is_random(self) -> bool:
        """Every trial starts from one state of the generators, so this takes another run."""
        again = Trial({})
        with fixed_seed(1):
            self._runner.score(again)
        assert again.outputs is not None and self._baseline.outputs is not None
        scores = worst_difference(self._baseline.scores, again.scores, {None: FLOAT32})
        return not scores.allowed or again.outputs.change_from(self._baseline.outputs) > 1e-6

    def _why_outputs_differ(self, new: Changes) -> str:
        if self._is_random():
            return _RANDOM
        if not new.keys() & _BATCHING:
            return ""
        if self._runner.samples.length is not None:
            return (
                "The model's output for a sample depends on how far it is padded, so your score "
                "depends on the batch size. Pass the padding mask to the model, and use it in "
                "attention and pooling."
            )
        return (
            "The model's output for a sample depends on the others in its batch, so your score "
            "depends on the batch size. Look for statistics over the batch, and for state that "
            "is kept between calls."
        )

    def _why_scores_differ(self, new: Changes, where: str, unseen: bool) -> str:
        if self._is_random():
            return _RANDOM
        metric = f"The metric {shortened(where, 60)!r}" + ", or the model," * unseen
        if "sort_by" in new:
            return (
                f"{metric} depends on the order of the samples, or on which ones share a batch. "
                "Add up over the samples, leave out the padding, and divide at the end."
            )
        if "batch_size" in new:
            return (
                f"{metric} depends on where the batches end, as a mean of the batches' means does. "
                "Add up over the samples, leave out any padding, and divide at the end."
            )
        return ""


_RANDOM = (
    "The outputs change from run to run, so other batches cannot give the same scores. Turn off "
    "random transforms, sampling and dropout for validation."
)


def _relative_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[float]:
    """Of the scores that are one number, other than counts."""
    new = dict(numbers(after, "."))
    for name, value in numbers(before, "."):
        if not isinstance(value, int):
            old, now = float(value), float(new.get(name, math.inf))
            same = old == now or (math.isnan(old) and math.isnan(now))
            change = 0.0 if same else abs(now - old) / max(abs(old), 1e-3)
            yield math.inf if math.isnan(change) else change
