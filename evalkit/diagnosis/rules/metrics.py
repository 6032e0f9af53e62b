"""Metrics that are slow, or are slow to feed."""

from collections import defaultdict
from collections.abc import Iterator

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.diagnosis.hotspots import mostly_at
from evalkit.timing.phases import COPIES, PACKING, Wait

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
_IN_WORDS = {
    "SurfaceDistance": "a Hausdorff or surface distance",
    "Dice": "Dice or IoU for each case",
    "AUROC": "a binary AUROC",
    "AveragePrecision": "a binary average precision",
    "Classification": "accuracy, precision, recall, F1 or IoU",
}


@rule("slow-metric")
def slow_metric(run: Analysis) -> Iterator[Finding]:
    forecaster = run.forecaster
    if forecaster is None or not forecaster.metrics or not run.matters(forecaster.scoring.wall):
        return
    spent, line = forecaster.scoring.wall, run.line_of("accumulate")
    name, work = max(forecaster.metrics.items(), key=lambda item: item[1].wall)
    seen = f"Metrics take {seconds(spent)} on the calling thread{mostly_at(line)}."
    seen += f" The slowest is {shortened(name, 60)}, at {seconds(work.wall)}." * bool(name)
    strategy = run.best_strategy()
    if run.matters(gain := run.gains[strategy]):
        holds_gil = run.gains["thread"] < gain / 2 and forecaster.scoring.gil > spent / 2
        one_worker = run.record.scoring is not None and name in forecaster.in_order()
        notes = ["They hold the GIL, so threads would save much less."] * holds_gil
        notes += ["The slowest has no merge(), so it would get one worker."] * one_worker
        fix = f"strategy={strategy!r}"
        advice = f"Run them in the background with {fix}, in evaluate() or an AsyncEvaluator."
        yield found(gain, seen, advice, " ".join(notes), at=line, fix=fix, metric=name, spent=spent)
    elif run.matters(spent / 3) and spent > 0.1:
        yield found(
            max(gain, 0.0),
            f"{seen} With {counted(forecaster.cores, 'core')} and the cost of passing batches on, "
            "workers would save little.",
            "Make the metric itself faster.",
            "To see its slow lines, use lines=.",
            at=line,
            metric=name,
            spent=spent,
        )


def _equivalent(kind: str) -> str | None:
    """The built-in for a class or a function, by its qualified or its bare name."""
    kind = "classification.f1_score" if kind == "f1_score" else kind.lower()
    if kind.startswith("evalkit.metrics") or "curve" in kind or "atfixed" in kind:
        return None
    return next((name for name, parts in _BUILT_INS.items() if any(p in kind for p in parts)), None)


@rule("built-in")
def built_in(run: Analysis) -> Iterator[Finding]:
    ledger, kinds = run.ledger, run.record.scoring.kinds if run.record.scoring else {}
    spent: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for entry in ledger.entries:
        label, scores = entry.label, entry.label.phase in ("accumulate", "compute")
        if scores and (ours := _equivalent(kinds.get(label.name, label.function or label.name))):
            spent[ours][label.name] += entry.seconds
    blocked = ledger.seconds["accumulate"] + ledger.seconds["compute"]
    blocked += ledger.time_in(Wait.full, Wait.drain, Wait.ranks)
    for ours, by_name in spent.items():
        total = sum(by_name.values())
        # Half is a guess. benchmarks/metrics.py has gains from a tenth to nearly all of it.
        if run.matters(gain := min(total / 2, blocked)):
            yield found(
                gain,
                f"{shortened(', '.join(by_name), 80)} takes {seconds(total)}.",
                f"If this is {_IN_WORDS[ours]}, evalkit.metrics.{ours} computes it faster.",
                "Check that the scores agree with evalkit.compare().",
                fix=f"evalkit.metrics.{ours}",
                metrics=list(by_name),
                spent=total,
            )


@rule("slow-compute")
def slow_compute(run: Analysis) -> Iterator[Finding]:
    if run.matters(spent := run.ledger.seconds["compute"]):
        name = max(run.ledger.of("compute"), key=lambda entry: entry.seconds).label.name
        line, which = run.line_of("compute"), f" of {shortened(name, 60)}" * bool(name)
        yield found(
            spent,
            f"The final compute{which} takes {seconds(spent)}{mostly_at(line)}. The model has "
            "finished by then, so nothing can run beside it.",
            "Do each batch's share of the work in update().",
            at=line,
            metric=name,
        )


@rule("copying")
def copying(run: Analysis) -> Iterator[Finding]:
    ledger = run.ledger
    if run.matters(spent := ledger.time_in(PACKING, COPIES)):
        copies = sum(entry.calls for entry in ledger.entries_in(COPIES))
        several = copies > ledger.batches
        share = "Each metric gets a copy, but those in one metrics.Apply(fn, {...}) share theirs."
        yield found(
            spent,
            f"Copying the batches for the metrics takes {seconds(spent)}.",
            "Pass the metrics only what they need, as tensors or arrays.",
            f"Many small objects are slow to copy. {share * several}".strip(),
            fix="evalkit.metrics.Apply(fn, metrics)" * several,
            copies=copies,
        )
