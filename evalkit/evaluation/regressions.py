"""The paired differences of two results, for a test at any level."""

from evalkit.base.errors import InputError
from evalkit.base.scores import name_of
from evalkit.evaluation.parts.gaps import Gap
from evalkit.evaluation.parts.score_trees import is_single, numbers_in
from evalkit.evaluation.parts.versus import check_alike, paired
from evalkit.evaluation.result import Result


def directions_in(result: Result) -> dict[str, int]:
    return result._directions or {}


def paired_gaps(after: Result, before: Result) -> dict[str, Gap]:
    """By name, for the scores that can be paired. Results of other samples are refused."""
    if not all(it._cases or it._blocks for it in (after, before)):
        first, second = ((it.samples or it.batches, it.complete) for it in (after, before))
        if first != second:
            raise InputError("These results are of different samples. Score both on the same.")
        return {}
    check_alike(after, before)
    ours, theirs = numbers_in(after.metrics), numbers_in(before.metrics)
    paths = (it for it in ours if is_single(it) and it in theirs)
    pairs = {name_of(it): paired(after, before, it, (ours[it], theirs[it])) for it in paths}
    return {name: Gap.between(*it) for name, it in pairs.items() if not isinstance(it, str)}
