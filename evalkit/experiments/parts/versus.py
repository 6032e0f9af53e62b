"""The paired difference between two results on the same samples."""

import math
import re
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from evalkit.base.errors import InputError
from evalkit.batches.walking import Path
from evalkit.experiments.parts.intervals import RARE_CLASSES, has_rare_classes
from evalkit.experiments.parts.jackknife import Estimate, jackknife
from evalkit.experiments.parts.score_trees import is_single, name_of, numbers_in
from evalkit.report.versus import Row, Versus

if TYPE_CHECKING:
    from evalkit.experiments.result import Result

_BETTER = {
    1: "acc accuracy precision recall f1 iou miou jaccard dice auroc auc ap map bleu rouge top "
    "ndcg mrr psnr ssim r2",
    -1: "loss error wer cer mse mae rmse nll perplexity ppl hausdorff hd95 assd distance fid ece",
}
_HOW = "Run both with the same loader, subset and seed."


def versus(a: "Result", b: "Result") -> Versus:
    by_case, by_block = _paired_cases(a, b), _have_the_same_blocks(a, b)
    ours, theirs = numbers_in(a.metrics), numbers_in(b.metrics)
    if not (paths := [path for path in ours if is_single(path) and path in theirs]):
        raise InputError("These results have no score in common. Use the same metrics and names.")
    rows = []
    for path in paths:
        difference = ours[path] - theirs[path]
        each = _differences(a, b, path, by_case) if by_case is not None else None
        if has_rare_classes(a.metrics, path) or has_rare_classes(b.metrics, path):
            found = Estimate(why_not=RARE_CLASSES)
        elif each is not None and len(each) > 1:
            without = (each.sum() - each) / (len(each) - 1)
            found = jackknife(float(each.mean()), without, np.ones(len(each)), paired=True)
        elif by_block:
            assert a._blocks is not None
            without = _left_out(a, path) - _left_out(b, path)
            found = jackknife(difference, without, np.array(a._blocks.sizes), paired=True)
        else:
            found = Estimate(why_not="It is no mean over cases, so run both with intervals=True")
        rows.append(Row(name_of(path), ours[path], theirs[path], difference, *found, _better(path)))
    return Versus(
        tuple(rows), "" if a.complete and b.complete else "Both are of a part of the data."
    )


def _paired_cases(a: "Result", b: "Result") -> list[int] | None:
    """For each of a's cases, its row among b's."""
    if a._cases is None or b._cases is None:
        return None
    ours, theirs = a._cases.ids, b._cases.ids
    if odd := (Counter(ours) - Counter(theirs)) + (Counter(theirs) - Counter(ours)):
        raise InputError(
            f"These results are of different samples: only one has the id {next(iter(odd))!r}. "
            + _HOW
        )
    row_of = {name: at for at, name in enumerate(theirs)}
    return list(range(len(ours))) if ours == theirs else [row_of[name] for name in ours]


def _have_the_same_blocks(a: "Result", b: "Result") -> bool:
    have_ids = a._cases is not None and b._cases is not None
    if (ours := a._blocks) is None or (theirs := b._blocks) is None:
        if have_ids:
            return False
        which = "Both results lack" if a._blocks is b._blocks else "One result lacks"
        raise InputError(
            f"{which} the blocks of samples that versus() pairs. Run evaluate() to its end on a "
            "dataset, with intervals=True or with ids=, for both."
        )
    same = (ours.sizes, ours.digest) == (theirs.sizes, theirs.digest)
    if not have_ids and not same:
        raise InputError(f"These results are of different samples, or other draws of them. {_HOW}")
    if not have_ids and not np.allclose(ours.checksums, theirs.checksums, rtol=1e-5):
        raise InputError(
            "These results are of different samples: their targets differ. If the samples are the "
            "same, and only encoded or padded differently, pass ids= to both runs."
        )
    return same


def _differences(a: "Result", b: "Result", path: Path, rows: list[int]) -> np.ndarray | None:
    """For each case, if the score is the mean of a column over the same cases in both."""
    columns = []
    for result in (a, b):
        assert result._cases is not None
        if (name := result._cases.means.get("/".join(path))) is None:
            return None
        column = np.array(result._cases.columns[name], float)
        mean = column[~np.isnan(column)].mean() if not np.isnan(column).all() else math.nan
        if not math.isclose(mean, numbers_in(result.metrics)[path], rel_tol=1e-9):
            return None
        columns.append(column)
    ours, theirs = columns[0], columns[1][rows]
    if (np.isnan(ours) != np.isnan(theirs)).any() or np.isinf(columns).any():
        return None
    return (ours - theirs)[~np.isnan(ours)]


def _left_out(result: "Result", path: Path) -> np.ndarray:
    blocks = result._blocks
    assert blocks is not None
    return np.array(blocks.left_out[blocks.paths.index(path)] if path in blocks.paths else np.nan)


def _better(path: Path) -> int:
    """1 if more is better, -1 if less is, and 0 if its name does not tell."""
    for step in reversed(path):
        words = set(re.findall(r"[a-z0-9]+", step.lower()))
        for sign in (-1, 1):  # "dice_loss" is a loss
            if words & set(_BETTER[sign].split()):
                return sign
    return 0
