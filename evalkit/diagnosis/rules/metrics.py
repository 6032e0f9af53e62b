"""Metrics that are slow, or are slow to feed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from evalkit.base.libraries import within
from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.places import Place, parts
from evalkit.diagnosis.rules.batches import has_small_batches
from evalkit.timing.phases import COPIES, INTERVALS, PACKING, Wait
from evalkit.timing.record import Frame, Sample

_SOON = 5  # runs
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
    if forecaster is None or not forecaster.metrics or has_small_batches(run):
        return
    spent = forecaster.scoring.wall - run.causes.explain("accumulate")
    if not run.matters(spent - run.ledger.time_in(COPIES)):
        return
    line, (option, control) = run.line_of("accumulate"), run.control_of("accumulate")
    name, work = max(forecaster.metrics.items(), key=lambda item: item[1].wall)
    what = "Metrics take" if run.record.scoring else "Work on the model's outputs takes"
    slowest = (
        f"The slowest metric is {shortened(name, 60)}, at {seconds(work.wall)}." if name else ""
    )
    seen = f"{what} {seconds(spent)} in the loop.", slowest, run.where(spent, "accumulate"), control
    strategy = run.best_strategy()
    gain, large = min(run.gains[strategy], spent), run.matters(spent / 2.5) and spent > 0.1
    fix, background = run.fixes.background(strategy)
    once_started = _once_started(run, forecaster.first_start)
    forecast = f"That is forecast to save {seconds(max(gain, 0.0))}."
    if run.matters(gain) and (gain > spent / 3 or not large):
        holds_gil = run.gains["thread"] < gain / 2 and forecaster.scoring.gil > spent / 2
        one_worker = run.record.scoring is not None and name in forecaster.in_order()
        notes = [forecast]
        if holds_gil:
            notes.append("It holds the GIL, so threads would save much less.")
        if once_started and strategy == "thread":
            notes.append(once_started.sentence)
        if one_worker:
            notes.append("The slowest is not mergeable, so it would get one worker.")
        yield found(
            spent,
            seen,
            background,
            " ".join(filter(None, notes)),
            at=line,
            fix=fix or NoFix.METRICS,
            during=Place("accumulate"),
            option=option,
            tier=Tier.SURE if fix else Tier.OPEN,
            forecast_gain=gain,
            metric=name,
            spent=spent,
        )
    elif large:
        fix, advice = "", "Make that work faster, or do less of it."
        cores = counted(forecaster.cores, "core")
        saved = f"about {seconds(gain)}" if run.matters(gain) else "little"
        more = f"With {cores}, background workers would save {saved}."
        if once_started:
            more = once_started.sentence
            # A script ends with this run. Anything else is likely to validate again.
            if once_started.runs <= _SOON and run.record.entry != "script":
                fix, advice = run.fixes.background("process")
        more = f"{more} {run.look_inside('accumulate')}".strip()
        yield found(
            spent,
            seen,
            advice,
            more,
            at=line,
            fix=fix or NoFix.EDIT,
            during=Place("accumulate"),
            option=option,
            tier=Tier.SURE if fix else Tier.OPEN,
            metric=name,
            spent=spent,
        )


class _OnceStarted(NamedTuple):
    runs: int
    sentence: str


def _once_started(run: Analysis, start: float) -> _OnceStarted | None:
    """What processes give, where only their first start keeps them from being the best."""
    warm, other = run.gains["process"] + start, max(run.gains["thread"], 0.0)
    if run.gains["process"] > other or not run.matters(warm - other):
        return None
    runs = math.ceil(start / (warm - other))
    sentence = (
        f"strategy='process' would save {seconds(warm)} in each run like this, but its first start "
        f"takes about {seconds(start)}. So it pays from {runs} runs in one program."
    )
    return _OnceStarted(runs, sentence)


def _sampled_in(run: Analysis, wanted: Callable[[list[Frame]], bool]) -> list[Sample]:
    frames, samples = run.record.frames, run.record.samples
    scoring = (it for it in samples if it.phase in ("scorer-init", "accumulate", "compute"))
    return [it for it in scoring if wanted([frames[index] for index in it.stack])]


@rule("metric-forward")
def metric_forward(run: Analysis) -> Iterator[Finding]:
    """Calling a torchmetrics metric also computes the batch's own value, and may update twice."""

    def beyond_update(stack: list[Frame]) -> bool:
        names = [
            it.function.rpartition(".")[2] for it in stack if within(it.module, ("torchmetrics",))
        ]
        return "forward" in names and "update" not in names

    samples = _sampled_in(run, beyond_update)
    if run.matters(spent := sum(it.seconds for it in samples)):
        line = run.blame.frame(max(samples, key=lambda it: it.seconds).stack)
        yield found(
            spent,
            f"Calling a metric computes a score for every batch, which takes {seconds(spent)}.",
            "Call metric.update(...) in place of metric(...), and compute once at the end.",
            "In Lightning, log the metric object itself."
            if run.fixes.framework == "lightning"
            else "",
            fix=NoFix.EDIT,
            at=line,
        )


@rule("faster-library")
def faster_library(run: Analysis) -> Iterator[Finding]:
    """benchmarks/drop_ins.py checks the scores, and measures the saving."""
    samples = _sampled_in(
        run, lambda stack: any(within(it.module, ("pycocotools",)) for it in stack)
    )
    if run.matters(spent := sum(it.seconds for it in samples)):
        stack = max(samples, key=lambda it: it.seconds).stack
        fix = "from faster_coco_eval import COCO, COCOeval_faster as COCOeval"
        if any(within(run.record.frames[index].module, ("torchmetrics",)) for index in stack):
            fix = "MeanAveragePrecision(backend='faster_coco_eval')"
        yield found(
            spent,
            f"pycocotools takes {seconds(spent)}.",
            "Use faster-coco-eval, which gives the same scores several times as fast.",
            f"Run `pip install faster-coco-eval`, and use `{fix}`.",
            at=run.blame.frame(stack),
            fix=fix or NoFix.OPTION,
            library="pycocotools",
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
        stake = min(total - run.causes.once("accumulate"), blocked)
        if run.matters(stake / 2):
            yield found(
                stake,
                f"{shortened(', '.join(by_name), 80)} takes {seconds(total)}.",
                f"If this is {_IN_WORDS[ours]}, evalkit.metrics.{ours} computes it faster.",
                "Check that the scores agree with evalkit.compare().",
                fix=f"from evalkit.metrics import {ours}",
                during=Place("accumulate", tuple(by_name)),
                tier=Tier.OPEN,
                metrics=list(by_name),
                spent=total,
            )


@rule("slow-compute")
def slow_compute(run: Analysis) -> Iterator[Finding]:
    own = [entry for entry in run.ledger.of("compute") if entry.label != INTERVALS.label]
    if run.matters(spent := sum(it.seconds for it in own) - run.causes.explain("compute")):
        name = max(own, key=lambda entry: entry.seconds).label.name
        line, control = run.line_of("compute"), run.control_of("compute")
        which = f", mostly for {shortened(name, 60)}" if name else ""
        yield found(
            spent,
            (
                f"Work after the last batch takes {seconds(spent)}{which}.",
                run.where(spent, "compute"),
                control.sentence,
            ),
            "Make it faster, do it less often, or move its per-batch part into the loop.",
            f"Workers cannot hide it, as the model is done. {run.look_inside('compute')}".strip(),
            fix=NoFix.EDIT,
            during=Place("compute"),
            at=line,
            option=control.option,
            tier=Tier.OPEN,
            metric=name,
        )


@rule("copying")
def copying(run: Analysis) -> Iterator[Finding]:
    ledger = run.ledger
    if run.matters(spent := ledger.time_in(PACKING, COPIES)):
        copies = sum(entry.calls for entry in ledger.entries_in(COPIES))
        several = copies > ledger.batches
        share = " To share one copy, group the metrics in metrics.Apply(fn, {...})."
        yield found(
            spent,
            f"Copying the batches for the metrics takes {seconds(spent)}.",
            "Pass the metrics only what they need, as tensors or arrays.",
            "Many small objects are slow to copy." + (share if several else ""),
            fix="from evalkit.metrics import Apply" if several else NoFix.CHOICE,
            during=parts(PACKING, COPIES),
            copies=copies,
        )
