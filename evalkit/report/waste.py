"""Rules that find work which need not be done, or need not be that slow."""

from collections.abc import Iterator
from pathlib import PurePath

from evalkit.base.text import counted, seconds, shortened
from evalkit.report.finding import Evidence, Finding
from evalkit.report.hotspots import quoted
from evalkit.report.ledger import NOT_VALIDATION
from evalkit.timing.phases import COPIES, PACKING
from evalkit.timing.record import STANDARD_PHASES, UNACCOUNTED, Frame, Repeats


def _before_the_loop(evidence: Evidence) -> tuple[float, float]:
    """Seconds of scorer-init, and of other set-up."""
    ledger = evidence.ledger
    scorers = ledger.seconds["scorer-init"]
    if ledger.loop is None:
        return scorers, 0.0
    elsewhere = ledger.spans_of("imports", "wait")
    excused = elsewhere["own"][elsewhere["start"] < ledger.loop[0] * 1e9].sum() / 1e9
    return scorers, max(0.0, ledger.stages()["before"] - float(excused) - scorers)


def set_up(evidence: Evidence) -> Iterator[Finding]:
    ledger = evidence.ledger
    scorers, other = _before_the_loop(evidence)
    if ledger.seconds.get("training"):  # the rest of the set-up is training's
        other = 0.0
    if evidence.matters(scorers + other):
        phases = ["scorer-init"] if scorers > other else [UNACCOUNTED, *_own_phases(evidence)]
        change = (
            "Build the scorers once and keep them, with reset() between epochs."
            if scorers > other
            else "If it runs before every validation, do it once and keep the result. If it only "
            "loads the model or the data, it is the price of a cold start."
        )
        yield Finding(
            "setup",
            scorers + other,
            "Set-up before the first batch takes "
            f"{seconds(scorers + other)}{evidence.at(*phases)}. "
            f"The loop takes {seconds(ledger.stages()['in'])}, so fewer batches or a faster model "
            f"cannot win this back. {change}",
        )


def _own_phases(evidence: Evidence) -> list[str]:
    known = (*STANDARD_PHASES, UNACCOUNTED, *NOT_VALIDATION)
    return [phase for phase in evidence.ledger.seconds if phase not in known]


def repetition(evidence: Evidence) -> Iterator[Finding]:
    blame = evidence.blame
    by_line: dict[Frame, list[Repeats]] = {}
    for repeats in evidence.record.repeats:
        if frame := blame.frame(repeats.stack):
            by_line.setdefault(frame, []).append(repeats)
    for frame, group in by_line.items():
        phases = {hotspot.phase for hotspot in blame.hotspots if hotspot.frame == frame}
        files = [it for it in group if it.kind == "file"]
        # Objects that are built while batches are handled are most likely the batches.
        builds = [
            it for it in group if it.kind == "object" and phases <= {"scorer-init", UNACCOUNTED}
        ]
        if not (files or builds) or phases & set(NOT_VALIDATION):
            continue
        times, again = (sum(getattr(it, n) for it in files or builds) for n in ("times", "again"))
        spent = blame.seconds_at(frame)
        if not files and "scorer-init" not in phases and times >= evidence.ledger.batches > 1:
            continue
        most = sum(spent if it.most_seconds is None else it.most_seconds for it in files or builds)
        if not evidence.matters(wasted := min(spent * again / times, most)):
            continue
        if files:
            name = shortened(PurePath(files[0].subject).name, 60)
            yield Finding(
                "repeated-read",
                wasted,
                f"{quoted(frame)} opens a file {counted(times, 'time')}, and "
                f"{counted(again, 'time')} it is one that was read before, such as {name}. The "
                f"line takes {seconds(spent)}. Read it once, and pass on what you need from it.",
            )
        else:
            yield Finding(
                "repeated-build",
                wasted,
                f"{quoted(frame)} builds {shortened(builds[0].subject, 60)} at least {times} "
                f"times, in {seconds(spent)}. Do the work that the builds share once, and keep "
                "the objects from one epoch to the next.",
            )


def model_use(evidence: Evidence) -> Iterator[Finding]:
    calls, blame = evidence.record.model_calls, evidence.blame
    predict = evidence.ledger.seconds["predict"]
    lines = {it: blame.frame(it.stack) for it in calls}

    def where(chosen: list[object]) -> str:
        frame = next((line for it, line in lines.items() if it in chosen and line), None)
        return f" at {quoted(frame)}" if frame else ""

    if twice := [it for it in calls if it.repeats * 2 >= it.calls]:
        again = {lines[it] for it in twice}
        sampled = sum(
            it.seconds for it in blame.hotspots if it.frame in again and it.phase == "predict"
        )
        wasted = min(
            max(sampled, sum(it.seconds for it in calls if lines[it] in again)), predict / 2
        )
        if wasted >= 0.2 * predict and wasted >= 0.01:
            yield Finding(
                "double-forward",
                wasted,
                f"The model runs a second time on the same input{where([*twice])}, "
                f"{counted(max(it.repeats for it in twice), 'time')}, in {seconds(wasted)}. Run it "
                "once, and take the loss and the predictions from that one output.",
            )
    if graphs := [it for it in calls if it.with_grad]:
        yield Finding(
            "gradients",
            0.1 * sum(it.seconds for it in graphs),
            f"Gradients are on{where([*graphs])}, though no backward pass follows. That keeps "
            "every activation in memory, and is put at a tenth of the model's time. Use "
            "`with torch.no_grad():`.",
        )
    if training := [it for it in calls if it.train_mode]:
        yield Finding(
            "train-mode",
            0.0,
            f"The model is in train mode{where([*training])}, so dropout and batch statistics "
            "change the score. Call model.eval() first.",
        )


def slow_steps(evidence: Evidence) -> Iterator[Finding]:
    ledger = evidence.ledger
    if evidence.matters(truth := ledger.seconds["truth"]):
        yield Finding(
            "slow-truth",
            truth,
            f"Building targets takes {seconds(truth)}{evidence.at('truth')}. They do not depend on "
            "the model: build them once and cache them, or move the work into the metric's worker "
            "with metrics.Apply(fn, metric).",
        )
    if evidence.matters(compute := ledger.seconds["compute"]):
        slowest = max(ledger.of("compute"), key=lambda entry: entry.seconds).label.name
        which = f" of {shortened(slowest, 60)}" if slowest else ""
        yield Finding(
            "slow-compute",
            compute,
            f"The final compute{which} takes {seconds(compute)}{evidence.at('compute')}, with no "
            "model left to overlap it. Do each batch's share of the work in update().",
        )
    unknown = ledger.seconds[UNACCOUNTED] - _before_the_loop(evidence)[1]
    if evidence.matters(unknown / 2) and (top := evidence.blame.top(UNACCOUNTED)):
        yield Finding(
            "unaccounted",
            unknown,
            f"{seconds(unknown)} is in no known phase. The largest line outside the phases is "
            f"{quoted(top.frame)}, at about {seconds(min(top.seconds, unknown))}. If it scores, "
            "put it in `with timed.accumulate:` to get a forecast for it. Otherwise use another "
            "`timed` phase, or look inside it with lines=.",
        )


def copying(evidence: Evidence) -> Iterator[Finding]:
    ledger = evidence.ledger
    copies = ledger.of("accumulate", COPIES.label.name)
    spent = ledger.time("accumulate", PACKING.label.name) + sum(it.seconds for it in copies)
    if evidence.matters(spent):
        several = sum(it.calls for it in copies) > ledger.batches
        share = " Each gets its own copy, but those in one metrics.Apply(fn, {...}) share one."
        yield Finding(
            "copying",
            spent,
            f"Copying the batches for the metrics takes {seconds(spent)}.{share * several} Pass "
            "only what they need, and as tensors or arrays rather than many small objects.",
        )
