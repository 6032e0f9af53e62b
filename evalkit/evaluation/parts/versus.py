"""The paired difference between two results on the same samples."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from evalkit.base.errors import InputError
from evalkit.base.scores import name_of
from evalkit.batches.walking import Path
from evalkit.evaluation.parts.blocks import Split, keys_of
from evalkit.evaluation.parts.evidence import Blocks, Cases
from evalkit.evaluation.parts.gaps import LeftOutScores
from evalkit.evaluation.parts.intervals import RARE_CLASSES, has_rare_classes
from evalkit.evaluation.parts.jackknife import Estimate, jackknife
from evalkit.evaluation.parts.means import terms_giving
from evalkit.evaluation.parts.score_trees import is_single, numbers_in
from evalkit.evaluation.parts.versus_view import Row, Versus

if TYPE_CHECKING:
    from evalkit.evaluation.result import Result

Pair = tuple[LeftOutScores, LeftOutScores]

_HOW = "Run both with the same loader, subset, seed, ids and groups."
_NO_BLOCKS = "It is no mean over cases, so run both with intervals=True"
_OTHER_BLOCKS = (
    "The two runs split their samples in other ways. Run both with the same batches, or use a "
    'value for each sample, as a loss gives with reduction="none"'
)


def versus(a: "Result", b: "Result") -> Versus:
    check_alike(a, b)
    ours, theirs = numbers_in(a.metrics), numbers_in(b.metrics)
    if not (paths := [path for path in ours if is_single(path) and path in theirs]):
        raise InputError("These results have no score in common. Use the same metrics and names.")
    rows = []
    for path in paths:
        name, this, other = name_of(path), ours[path], theirs[path]
        if has_rare_classes(a.metrics, path) or has_rare_classes(b.metrics, path):
            found = Estimate(why_not=RARE_CLASSES)
        elif isinstance(pair := paired(a, b, path, (this, other)), str):
            found = Estimate(why_not=pair)
        else:
            found = jackknife(*pair[0].minus(pair[1])[:3], paired=True)
        known = {(it._directions or {}).get(name, 0) for it in (a, b)} - {0}
        better = known.pop() if len(known) == 1 else 0
        rows.append(Row(name, this, other, this - other, *found, better))
    remark = "" if a.complete and b.complete else "Both are of a part of the data."
    return Versus(tuple(rows), remark, a._cases, b._cases)


def check_alike(a: "Result", b: "Result") -> None:
    """Refuse two results that are not of the same samples, or that keep too little to tell."""
    if a._cases is not None and b._cases is not None:
        _check_cases(a._cases, b._cases)
    else:
        _check_blocks(a._blocks, b._blocks)


def paired(a: "Result", b: "Result", path: Path, scores: tuple[float, float]) -> Pair | str:
    """Both scores without each of the same blocks, or why that cannot be had."""
    return _by_case(a, b, path, scores) or _by_block(a, b, path, scores)


def _check_cases(a: Cases, b: Cases) -> None:
    ours, theirs = Counter(a.ids), Counter(b.ids)
    if odd := (ours - theirs) + (theirs - ours):
        raise InputError(
            f"These results are of different samples: only one has the id {next(iter(odd))!r}. "
            + _HOW
        )
    first, second = (Counter(zip(it.ids, it.groups or it.ids, strict=True)) for it in (a, b))
    if first != second:
        raise InputError("These results have other groups. Pass the same groups= to both runs.")


def _check_blocks(a: Blocks | None, b: Blocks | None) -> None:
    if a is None or b is None:
        which = "Both results lack" if a is b else "One result lacks"
        raise InputError(
            f"{which} the blocks of samples that versus() pairs. Run evaluate() to its end, with "
            "intervals=True or with ids=, for both."
        )
    if a.keeps_groups != b.keeps_groups:
        raise InputError(
            "One of these results is from an earlier evalkit, which split the samples in another "
            "way. Run that evaluation again."
        )
    if not _are_the_same(a, b):
        raise InputError(f"These results are of different samples, or other draws of them. {_HOW}")
    if not np.allclose(a.checksums, b.checksums, rtol=1e-5):
        raise InputError(
            "These results are of different samples: their targets differ. If the samples are the "
            "same, and only ordered, encoded or padded differently, pass ids= to both runs."
        )


def _are_the_same(a: Blocks, b: Blocks) -> bool:
    return (a.sizes, a.digest) == (b.sizes, b.digest)


def _by_case(a: "Result", b: "Result", path: Path, scores: tuple[float, float]) -> Pair | None:
    """With each group left out in turn, if the score is the mean of a column in both."""
    found = []
    for result, score in zip((a, b), scores, strict=True):
        if (cases := result._cases) is None or (name := cases.means.get("/".join(path))) is None:
            return None
        values = np.array(cases.columns[name], float)
        weighings = 1.0, np.array(cases.weights.get(name, 1.0))
        if (terms := terms_giving(score, values, weighings)) is None:
            return None
        found.append(terms.left_out(score, Split(keys_of(cases.groups or cases.ids))))
    return found[0], found[1]


def _by_block(a: "Result", b: "Result", path: Path, scores: tuple[float, float]) -> Pair | str:
    splits, found = [], []
    for result, score in zip((a, b), scores, strict=True):
        if (blocks := result._blocks) is None or _parts_its_groups(blocks, result._cases):
            return _NO_BLOCKS
        if (own := next((it for it in (blocks, *blocks.others) if path in it.paths), None)) is None:
            why_not = blocks.why_not.get(name_of(path), _NO_BLOCKS)
            return why_not if result.intervals else _NO_BLOCKS
        splits.append(own)
        without = np.array(own.left_out[own.paths.index(path)])
        found.append(LeftOutScores(score, without, np.array(own.sizes)))
    return (found[0], found[1]) if _are_the_same(*splits) else _OTHER_BLOCKS


def _parts_its_groups(blocks: Blocks, cases: Cases | None) -> bool:
    """A result in format 1 dealt out the samples of one id one by one."""
    return not blocks.keeps_groups and cases is not None and len(set(cases.ids)) < len(cases.ids)
