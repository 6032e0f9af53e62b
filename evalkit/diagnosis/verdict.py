"""A run in two or three sentences: what took the time, what to do, and what that wins."""

from collections import Counter

from evalkit.base.text import counted, duration, seconds, shortened, visible
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding
from evalkit.diagnosis.ledger import NOT_VALIDATION, Entry
from evalkit.timing.phases import Wait
from evalkit.timing.record import TRAINING, UNACCOUNTED, Label

_IN_WORDS = {UNACCOUNTED: "untimed code", "wait": "waiting"}


def verdict_of(run: Analysis, findings: list[Finding]) -> str:
    """It leads with the first finding."""
    stopped = _stopped(run)
    if not findings:
        stay = "No other strategy would be much faster, so stay serial."
        advice = stay if run.gains else "No change is expected to save much."
        if run.record.model_calls and run.model_seconds > max(1.0, 0.7 * run.ledger.validation):
            advice = (
                "Only a faster model would help, and evalkit.tune() tries the settings for one."
            )
        return f"{stopped}{_time_on_ranks(run) or _time_here(run)} {advice}"
    first, total = findings[0], _total(run)
    saves = "By a trial, that saves" if first.basis == "measured" else "The time at stake is"
    gain = f"{saves} {seconds(first.seconds)}" if first.seconds else ""
    return f"{stopped}{first._lead} {first._advice} " + (
        f"{gain}, and {total[0].lower()}{total[1:]}." if gain else f"{total}."
    )


def _stopped(run: Analysis) -> str:
    """For a run that was cut short in the middle of a pass."""
    record = run.record
    if not (record.stopped or record.ended_by) or not record.passes or not record.batches:
        return ""
    last, rows = record.passes[-1], record.batches.rows
    if last.expected is None or last.batches >= last.expected:
        done = counted(last.batches, "batch", "batches")
        return f"Stopped after {done}. " if record.stopped else ""
    rows = rows[-last.batches :]
    took = (rows["end"] - rows["start"]) / 1e9
    each = float(took[1:].mean() if len(took) > 2 else took.sum() / max(len(took), 1))
    whole = float(took.sum()) + each * (last.expected - last.batches)
    return (
        f"Stopped after {last.batches:,} of {last.expected:,} batches, and all would take about "
        f"{duration(whole)}. "
    )


def _total(run: Analysis) -> str:
    ledger, total = run.ledger, run.ledger.validation
    took = f"Validation took {seconds(total)}"
    if ledger.seconds.get(TRAINING):
        took += f" ({total / ledger.with_training:.0%} of training and validation)"
    if run.record.ended_by:
        took += f" until {visible(run.record.ended_by)} ended it"
    return took


def _time_here(run: Analysis) -> str:
    ledger, total = run.ledger, run.ledger.validation
    top = next(row for row in ledger.rows if row.phase not in NOT_VALIDATION)
    subject = _IN_WORDS.get(top.phase) or shortened(top.phase, 40)
    if top.parts and top.parts[0][1] > 0.8 * top.seconds:
        name = top.parts[0][0]
        if Label(top.phase, name) == Wait.device.label:
            subject, name = "waiting for the model", "on the GPU"
        is_bracketed = name.startswith("(") and name.endswith(")")
        subject += f" ({shortened(name[1:-1] if is_bracketed else name, 40)})"
    return (
        f"{_total(run)}, and {top.seconds / total if total > 0 else 0.0:.0%} of that is {subject}."
    )


def _time_on_ranks(run: Analysis) -> str:
    """For a caller that only started ranks and waited for them."""
    ledger = run.ledger
    ranks = [at for at, lane in enumerate(run.record.lanes) if lane.kind == "rank"]
    if not ranks or ledger.loop is not None:
        return ""
    work: Counter[str] = Counter()
    for at in ranks:
        work.update(ledger.lane_seconds(at))
    del work["wait"]
    mostly = "".join(f", mostly on {shortened(phase, 40)}" for phase, _ in work.most_common(1))
    return (
        f"It took {seconds(ledger.time_in(Wait.start))} to start {counted(len(ranks), 'rank')}, "
        f"and they ran for {seconds(ledger.time_in(Wait.ranks))}{mostly}."
    )


def what_would_not_help(run: Analysis, findings: list[Finding]) -> str:
    """The usual remedies that cannot win much here."""
    if run.forecaster is None or any(it.kind == "unaccounted" for it in findings):
        return ""
    limits = [
        ("Background metrics", "accumulate", run.forecaster.scoring.wall),
        ("Prefetching", "data", run.ledger.seconds["data"]),
    ]
    if not any(lane.kind == "gpu" for lane in run.record.lanes):  # else its time is the device's
        limits.append(("A faster model", "predict", run.ledger.seconds["predict"]))
    return " ".join(
        f"{remedy} would save "
        + ("less than 1 ms." if most < 1e-3 else f"at most {seconds(most)}.")
        for remedy, phase, most in limits
        if most and not run.matters(most) and _was_seen(run.ledger.of(phase))
    )


def _was_seen(entries: list[Entry]) -> bool:
    """With only a stray sample or two, a phase may have been taken for another one."""
    return any(it.label.source != "sampled" for it in entries) or sum(e.calls for e in entries) > 2
