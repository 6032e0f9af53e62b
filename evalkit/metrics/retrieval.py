"""nDCG, MRR, MAP, recall, precision and hit rate at k, as trec_eval defines them."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.metrics import cases
from evalkit.metrics.contract import check_mergeable
from evalkit.metrics.faults import Strays
from evalkit.metrics.kernels import choice
from evalkit.metrics.labelled import ratio
from evalkit.metrics.labels import inputs
from evalkit.metrics.sums import Sum

_DEEPEST = 32  # for which inserting each candidate beats a selection
_SCORES = ("ndcg", "mrr", "map", "recall", "precision", "hit_rate")


class Retrieval:
    """Scores and relevance, with a row for each query and a column for each candidate.

    Relevance is 0 or a positive grade, or else the column of each query's one relevant candidate.
    Among tied scores the less relevant comes first, so a tie never helps. A score of -inf
    means not retrieved. A query with nothing relevant is left out, and counted as `excluded`.

    For each K in `top_k` it gives `ndcg@K`, `mrr@K`, `map@K`, `recall@K`, `precision@K` and
    `hit_rate@K`, as trec_eval defines them. nDCG's gain is the grade itself. For the others, any
    grade above 0 is relevant. `map@K` divides by all relevant candidates, where torchmetrics
    divides by those that were found. Pad short rows with the score -inf and the relevance 0.
    """

    _needs_no_copy = _exact = True

    def __init__(self, top_k: int | Iterable[int] = (10,)) -> None:
        ks = top_k if isinstance(top_k, Iterable) else [top_k]
        self.top_k = tuple(whole_number("Each of top_k", k) for k in ks)
        if not self.top_k:
            raise InputError("top_k needs at least one k, as in top_k=(10,).")
        self.reset()

    def reset(self) -> None:
        self._totals, self._counts = Sum(), Sum()  # the second: queries, those scored, NaNs
        self._strays = Strays()

    @property
    def _names(self) -> list[str]:
        return [f"{name}@{k}" for k in self.top_k for name in _SCORES]

    @property
    def higher_is_better(self) -> dict[str, bool]:
        return dict.fromkeys(self._names, True)

    def update(self, output: Any, target: Any) -> None:
        scores, grades, is_bad = _checked(*inputs.as_pair(output, target), self._strays)
        depth = min(max(self.top_k), scores.shape[1])
        first = _first(scores, grades, depth)
        gains = Sum.widen(grades.gather(1, first))
        if scores.is_floating_point():
            gains = gains.masked_fill(scores.gather(1, first).isneginf(), 0)
        ideal, relevant = (
            Sum.widen(grades.gather(1, _first(grades, grades, depth))),
            (grades > 0).sum(1),
        )
        values = torch.cat([_at(k, gains[:, :k], ideal[:, :k], relevant) for k in self.top_k])
        counts = relevant > 0
        if cases.are_wanted():
            cases.give(self, dict(zip(self._names, values.where(counts, torch.nan), strict=True)))
        self._totals.add(values.where(counts, 0.0).sum(1))
        self._counts.add(torch.stack([torch.ones_like(counts).sum(), counts.sum(), is_bad.long()]))

    def merge(self, other: Self) -> None:
        check_mergeable(self, other, "top_k")
        self._totals.merge(other._totals)
        self._counts.merge(other._counts)
        self._strays.merge(other._strays)

    def compute(self) -> dict[str, Any]:
        seen, scored, faults = np.broadcast_to(self._counts.read(), 3).tolist()
        if faults or (stray := self._strays.first()) is not None:
            found = "The output holds NaN" if faults else f"The target holds {stray:.12g}"
            raise InputError(
                f"{found}. No score may be NaN, and no relevance NaN, negative or no column. Pad a "
                "short row with the score -inf and the relevance 0."
            )
        means = ratio(np.broadcast_to(self._totals.read(), len(self._names)), scored).tolist()
        return {
            **dict(zip(self._names, means, strict=True)),
            "queries": scored,
            "excluded": seen - scored,
        }


def _checked(
    scores: torch.Tensor, target: torch.Tensor, strays: Strays
) -> tuple[torch.Tensor, ...]:
    """The scores, the grades, and whether a score is NaN. Asking that now would sync a device."""
    is_column = target.shape == scores.shape[:1] and not target.is_floating_point()
    if scores.ndim != 2 or not scores.shape[1] or not (is_column or target.shape == scores.shape):
        raise InputError(
            "Retrieval needs scores shaped (queries, candidates), and relevance of that shape or "
            f"a column for each query. Got {tuple(scores.shape)} and {tuple(target.shape)}."
        )
    if not len(scores):
        return scores, scores.float(), scores.new_zeros((), dtype=torch.bool)
    if is_column:
        grades = target[:, None] == torch.arange(scores.shape[1], device=target.device)
        strays.note(target, ~grades.any(1))
    else:
        grades, lowest = target, target.min()
        strays.note(lowest, ~(lowest >= 0))
    return scores, grades.float(), scores.max().isnan()


def _first(scores: torch.Tensor, grades: torch.Tensor, depth: int) -> torch.Tensor:
    """The columns of the first `depth` candidates: by score, and then the less relevant."""
    suits = choice.uses_numpy(scores) and scores.dtype == torch.float32 and depth <= _DEEPEST
    if suits and (compiled := choice.compiled_for(scores.numel())):
        first = np.empty((len(scores), depth), np.int64)
        compiled.first_of_each_row(scores.contiguous().numpy(), grades.contiguous().numpy(), first)
        return torch.from_numpy(first)
    if scores.element_size() > 4 or not scores.is_floating_point():
        by_grade = grades.argsort(dim=1, stable=True)
        by_score = scores.gather(1, by_grade).argsort(dim=1, descending=True, stable=True)
        return by_grade.gather(1, by_score[:, :depth])
    # Both fit in one integer, which spares the sorts. A float's bits are a sign and a magnitude.
    bits = scores.float().view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long() << 32
    return keys.sub_(grades.view(torch.int32) & 0x7FFFFFFF).topk(depth).indices


def _at(k: int, gains: torch.Tensor, ideal: torch.Tensor, relevant: torch.Tensor) -> torch.Tensor:
    """Each of `_SCORES`, for each query."""
    ranks = torch.arange(1, gains.shape[1] + 1, device=gains.device, dtype=gains.dtype)
    hits, discounts = (gains > 0).to(gains.dtype), 1 / torch.log2(ranks + 1)
    found = hits.sum(1)
    return torch.stack(
        [
            (gains * discounts).sum(1) / (ideal * discounts).sum(1),
            (hits / ranks).amax(1),
            (hits * hits.cumsum(1) / ranks).sum(1) / relevant,
            found / relevant,
            found / k,
            found.clamp(max=1),
        ]
    )
