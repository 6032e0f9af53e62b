"""The scores that are the mean of a column of a metric's rows, as a term for each sample."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evalkit.base.scores import Detailed
from evalkit.batches.walking import Path
from evalkit.evaluation.parts.blocks import Split, divides
from evalkit.evaluation.parts.evidence import Samples
from evalkit.evaluation.parts.gaps import LeftOutScores

_SAME = 1e-6  # a device without float64 rounds that much


class Terms(NamedTuple):
    """The score is the sum of `totals` over that of `weights`."""

    totals: Any
    weights: Any
    samples: int  # that count
    by_batch: bool = False  # only the sums over whole batches have a meaning

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / weight) if (weight := self.weights.sum()) else math.nan

    def gives(self, score: float) -> bool:
        return math.isclose(self.mean, score, rel_tol=_SAME)

    def left_out(self, score: float, units: Split) -> LeftOutScores:
        """The sizes are in samples, and are 0 for a unit that does not count."""
        without = units.means_without_each(self.totals, self.weights) + score - self.mean
        weights = units.sums(self.weights)
        return LeftOutScores(score, without, weights * self.samples / (weights.sum() or 1), True)


def terms_of(values: Any, weights: Any) -> Terms:
    """A row that is NaN does not count, as for a case that lacks a class."""
    weights = np.where(np.isnan(values), 0.0, weights)
    totals = np.where(weights == 0, 0.0, values) * weights
    return Terms(totals, weights, int(np.count_nonzero(weights)))


def terms_giving(score: float, values: Any, weighings: Sequence[Any]) -> Terms | None:
    """Also if it is their geometric mean, as a perplexity is. The terms then move as it does."""
    if (terms := _closest(score, values, weighings)).gives(score):
        return terms
    if not 0 < score < math.inf or (values <= 0).any():
        return None
    terms = _closest(score, score * (1 + np.log(values / score)), weighings)
    return terms if terms.gives(score) else None


def _closest(score: float, values: Any, weighings: Sequence[Any]) -> Terms:
    return min((terms_of(values, it) for it in weighings), key=lambda it: abs(it.mean - score))


class Columns:
    def __init__(self, samples: Samples, detail: Detailed) -> None:
        self._score, self._samples, self._by_batch = detail.score, len(samples.keys), False
        self._rows, owners, shares = [], [], []  # for each row, its sample and its share of one
        for at, entry in samples.entries.items():
            if (rows := detail.rows.get(at)) is None or not (size := len(entry.keys)):
                continue
            self._by_batch |= not (entry.splits and divides(entry.keys, rows.size))
            self._rows.append(rows)
            owners.append(samples.starts[at] + np.arange(rows.size) * size // rows.size)
            shares.append(np.full(rows.size, size / rows.size))
        self._owners, self._weighings = _joined(owners).astype(int), [1.0]
        self._is_weighed = bool(self._rows) and self._rows[0].weights is not None
        if self._is_weighed:  # a Mean decides only at the end whether samples or tokens count
            self._weighings = [_joined(shares), _joined([it.weights for it in self._rows])]
        # A metric that has blocks too is better served by those than by whole batches.
        if self._by_batch and detail.left_out is not None:
            self._rows = []

    def terms(self, path: Path, score: float) -> Terms | None:
        for column in self._candidates(path):
            if self._rows and all(column in it.columns for it in self._rows):
                values = _joined([it.columns[column] for it in self._rows])
                if terms := terms_giving(score, values, self._weighings):
                    return self._by_sample(terms)
                if self._is_weighed and not column:  # a Mean may weigh each of its terms apart
                    return self._by_sample(_closest(score, values, self._weighings))
        return None

    def _candidates(self, path: Path) -> list[Any]:
        match path:
            case ("per_class", name, int(at)) if self._rows:
                labels = self._score["per_class"].get("class", ())
                return [name] if len(labels) == 1 else [f"{name}_{it}" for it in labels[at:][:1]]
        return ["/".join(map(str, path))]

    def _by_sample(self, terms: Terms) -> Terms:
        totals, weights = (np.bincount(self._owners, it, self._samples) for it in terms[:2])
        samples = self._samples if self._by_batch else np.count_nonzero(weights)
        return Terms(totals, weights, int(samples), self._by_batch)


def _joined(parts: list[Any]) -> Any:
    return np.concatenate([np.empty(0), *parts])
