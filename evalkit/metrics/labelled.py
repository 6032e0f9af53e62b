"""What the metrics on class labels have in common."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.metrics import cases
from evalkit.metrics.contract import check_mergeable
from evalkit.metrics.faults import LabelFaults
from evalkit.metrics.kernels import choice
from evalkit.metrics.labels import inputs, masks
from evalkit.metrics.sums import Sum

Sums = dict[str, Sum]


class LabelMetric:
    """Its state is sums by name, and its public attributes are its settings.

    0s and 1s shaped (N, classes, ...) are masks, as scikit-learn and MONAI read them. But a batch
    of label maps can look the same by chance. So such a batch is counted in both ways, and the
    count as masks holds if every batch could be read so.
    """

    _SUMS: tuple[str, ...]
    _fewest_mask_dimensions: float
    _of_masks: Sums | None = None  # None once a batch was no masks
    _has_masks = False
    _why_not: Mapping[str, str] = MappingProxyType({})  # for "masks" or "labels": a batch's error

    def __init__(self, num_classes: int, threshold: float | None) -> None:
        self.num_classes = whole_number("num_classes", num_classes, minimum=2)
        if threshold is not None and not (
            isinstance(threshold, Real) and not math.isnan(threshold)
        ):
            raise InputError(
                "threshold is the number above which a score means that a class is there. Got "
                f"threshold={threshold!r}."
            )
        self.threshold = threshold
        self.reset()

    def reset(self) -> None:
        self._sums: Sums = {name: Sum() for name in self._SUMS}
        self._of_masks = defaultdict(Sum)
        self._has_masks, self._why_not = False, {}
        self._faults = LabelFaults(self.num_classes)

    def _add(self, output: Any, target: Any, *rest: Any) -> None:
        output, target = inputs.as_pair(output, target)
        found = None if self._of_masks is None else self._as_masks(output, target)
        if found is None or self._of_masks is None:
            self._add_labels(output, target, *rest)
            if target.numel():
                self._of_masks = None
            return
        self._has_masks = True
        with self._noting("labels"), cases.collected():  # the cases are those of the masks
            self._add_labels_too(output, target, *rest)
        with self._noting("masks"):
            if output.shape[1] != self.num_classes:
                raise InputError(
                    f"The output and the target are 0s and 1s shaped {tuple(output.shape)}. If "
                    "they are masks with the classes last, pass .movedim(-1, 1) of both. If they "
                    "are labels, say so with a channel on the target: target[:, None]."
                )
            self._add_masks(*found, self._of_masks, *rest)

    def _as_masks(self, output: torch.Tensor, target: torch.Tensor) -> masks.Pair | None:
        if output.ndim < self._fewest_mask_dimensions or not target.numel():
            return None
        if not masks.have_the_shape(output, target, self.num_classes):
            return None
        return masks.as_masks(output, target, self.threshold, getattr(self, "ignore_index", None))

    @contextlib.contextmanager
    def _noting(self, reading: str) -> Iterator[None]:
        """An error in one reading is raised by `compute`, if that reading is the one that holds."""
        try:
            yield
        except InputError as error:
            self._why_not = {reading: error.args[0], **self._why_not}

    def _add_labels(self, output: torch.Tensor, target: torch.Tensor, *rest: Any) -> None:
        raise NotImplementedError

    def _add_labels_too(self, output: torch.Tensor, target: torch.Tensor, *rest: Any) -> None:
        self._add_labels(output, target, *rest)

    def _add_masks(self, found: torch.Tensor, truth: torch.Tensor, sums: Sums, *rest: Any) -> None:
        raise NotImplementedError

    @property
    def shrink(self) -> Any:
        """None for a subclass of the user's, whose `update` may need the scores."""
        is_ours = type(self).__module__.startswith("evalkit.metrics.")
        return inputs.ToLabels(self.num_classes, self.threshold) if is_ours else None

    def merge(self, other: Self) -> None:
        check_mergeable(self, other, *(name for name in vars(self) if not name.startswith("_")))
        self._faults.merge(other._faults)
        for name, total in self._sums.items():
            total.merge(other._sums[name])
        if self._of_masks is None or other._of_masks is None:
            self._of_masks = None
        else:
            for name, total in other._of_masks.items():
                self._of_masks[name].merge(total)
        self._has_masks |= other._has_masks
        self._why_not = {**other._why_not, **self._why_not}

    @property
    def _reads_masks(self) -> bool:
        return self._has_masks and self._of_masks is not None

    def _read(self, name: str, *shape: int) -> NDArray[Any]:
        if error := self._why_not.get("masks" if self._reads_masks else "labels"):
            raise InputError(error)
        if self._reads_masks and self._of_masks is not None:
            return np.broadcast_to(self._of_masks.get(name, Sum()).read(), shape)
        self._faults.check()
        return np.broadcast_to(self._sums[name].read(), shape)


class CaseMetric(LabelMetric):
    """Averages over the classes within a case, and then over the cases.

    A class that a case's truth lacks is left out of that case, and counted as excluded.
    """

    _SUMS = ("by_class", "by_case", "present", "cases", "missed")
    _SCORES: tuple[str, ...]
    _MORE_IS_BETTER: bool
    _fewest_mask_dimensions = 3

    def __init__(self, num_classes: int, include_background: bool, threshold: float | None) -> None:
        super().__init__(num_classes, threshold)
        self.include_background = bool(include_background)
        choice.compiled_for(choice.WORTH_COMPILING)  # now, and not in each worker's first batch

    @property
    def higher_is_better(self) -> dict[str, Any]:
        scores = dict.fromkeys(self._SCORES, self._MORE_IS_BETTER)
        return {**scores, "per_class": scores}

    @property
    def _first_class(self) -> int:
        return 0 if self.include_background else 1

    def _add_cases(self, scores: torch.Tensor, present: torch.Tensor, sums: Sums) -> None:
        """`scores` is (score, case, class), and `present` is (case, class)."""
        scores = torch.where(present, scores, 0.0)
        classes = present.sum(1)
        if cases.are_wanted():
            cases.give(self, self._columns(scores, present))
        sums["by_class"].add(scores.sum(1))
        sums["by_case"].add((scores.sum(2) / classes.clamp(min=1)).sum(1))
        sums["present"].add(present.sum(0))
        sums["cases"].add(torch.stack([torch.ones_like(classes), classes.clamp(max=1)]).sum(1))

    def _columns(self, scores: torch.Tensor, present: torch.Tensor) -> dict[str, torch.Tensor]:
        """NaN where a case's truth lacks the class, or all classes."""
        columns = dict(zip(self._SCORES, scores.sum(2) / present.sum(1), strict=True))
        if (classes := present.shape[1]) > 1:
            for name, by_class in zip(self._SCORES, scores.where(present, math.nan), strict=True):
                labels = range(self.num_classes - classes, self.num_classes)
                columns |= {f"{name}_{it}": own for it, own in zip(labels, by_class.T, strict=True)}
        return columns

    def _averages(self) -> dict[str, Any]:
        first_class = self._first_class
        classes, names = self.num_classes - first_class, self._SCORES
        present, (seen, scored) = self._read("present", classes), self._read("cases", 2)
        overall = ratio(self._read("by_case", len(names)), scored)
        by_class = ratio(self._read("by_class", len(names), classes), present)
        return {
            **dict(zip(names, overall.tolist(), strict=True)),
            "per_class": {
                "class": list(range(first_class, self.num_classes)),
                **dict(zip(names, by_class.tolist(), strict=True)),
                "cases": present.tolist(),
            },
            "cases": int(scored),
            "excluded": int(seen * classes - present.sum()),
        }


def ratio(top: Any, bottom: Any) -> NDArray[np.float64]:
    """NaN where there was nothing to count."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(top, bottom))
