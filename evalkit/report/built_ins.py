"""The rule that suggests a built-in metric in place of a slower one for the same score."""

from collections import defaultdict
from collections.abc import Iterator

from evalkit.base.text import seconds, shortened
from evalkit.report.finding import Evidence, Finding
from evalkit.timing.phases import Wait

_WAITS_FOR_METRICS = (Wait.full, Wait.drain, Wait.ranks)
# Parts of a library function's or class's name, and the built-in that gives the same score.
_BUILT_INS = {
    "SurfaceDistance": ("hausdorff", "surfacedistance", "surface_distance", "hd95"),
    "Dice": ("dicemetric", "dicescore", "compute_dice", "meaniou"),
    "AUROC": ("binaryauroc", "roc_auc", "rocauc"),
    "AveragePrecision": ("binaryaverageprecision", "average_precision_score", "binaryauprc"),
    "Classification": (
        *("multiclassaccuracy", "multiclassf1", "multiclassprecision", "multiclassrecall"),
        *("multiclassjaccard", "accuracy_score", "classification.f1_score", "jaccard_score"),
    ),
}


def _equivalent(kind: str) -> str | None:
    """The built-in for a class or a function, by its qualified or its bare name."""
    kind = "classification.f1_score" if kind == "f1_score()" else kind.lower()
    if kind.startswith("evalkit.metrics") or "curve" in kind or "atfixed" in kind:
        return None
    return next((name for name, parts in _BUILT_INS.items() if any(p in kind for p in parts)), None)


def suggestions(evidence: Evidence) -> Iterator[Finding]:
    ledger, scoring = evidence.ledger, evidence.record.scoring
    kinds = scoring.kinds if scoring else {}
    spent: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for entry in ledger.entries:
        name, scores = entry.label.name, entry.label.phase in ("accumulate", "compute")
        if scores and (built_in := _equivalent(kinds.get(name, name))):
            spent[built_in][name] += entry.seconds
    blocked = ledger.seconds["accumulate"] + ledger.seconds["compute"]
    blocked += sum(ledger.time("wait", wait.label.name) for wait in _WAITS_FOR_METRICS)
    for built_in, by_name in spent.items():
        names, total = shortened(", ".join(by_name), 80), sum(by_name.values())
        # Half is a guess. benchmarks/metrics.py has gains from a tenth to nearly all of it.
        if evidence.matters(gain := min(total / 2, blocked)):
            yield Finding(
                "built-in",
                gain,
                f"{names} takes {seconds(total)}, and by its name evalkit.metrics.{built_in} does "
                "the same job faster. Check that the scores agree with evalkit.compare().",
            )
