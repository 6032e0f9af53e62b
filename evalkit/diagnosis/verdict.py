"""A run in two or three sentences: what took the time, what to do, and what that wins."""

from collections import Counter

from evalkit.base.text import counted, seconds, shortened, visible
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding
from evalkit.diagnosis.hotspots import location
from evalkit.diagnosis.ledger import NOT_VALIDATION
from evalkit.timing.phases import OVERHEAD, Wait
from evalkit.timing.record import SAMPLE_SECONDS, TRAINING, UNACCOUNTED, Label

_IN_WORDS = {UNACCOUNTED: "untimed code", "wait": "waiting"}


def verdict_of(run: Analysis, findings: list[Finding]) -> str:
    took = _time_on_ranks(run) or _time_here(run)
    return f"{took} {_advice(run, findings)}"


def _time_here(run: Analysis) -> str:
    ledger, wall, total = run.ledger, run.record.wall, run.ledger.validation
    top = next(row for row in ledger.rows if row.phase not in NOT_VALIDATION)
    subject = _IN_WORDS.get(top.phase) or shortened(top.phase, 40)
    if top.parts and top.parts[0][1] > 0.8 * top.seconds:
        name = top.parts[0][0]
        subject += f" {name}" if Label(top.phase, name) in OVERHEAD else f" ({shortened(name, 40)})"
    hotspot = run.blame.top(top.phase)
    if hotspot is not None and hotspot.seconds > top.seconds / 2:
        subject += f" at {location(hotspot.frame.file, hotspot.frame.line)}"
    took = f"This run took {seconds(wall)}"
    if ledger.seconds.get(TRAINING):
        took = f"Validation took {seconds(total)} ({total / wall:.0%} of this run)"
    elif total < 0.9 * wall:
        took = f"Without imports, this run took {seconds(total)}"
    if run.record.ended_by:
        took += f" until {visible(run.record.ended_by)} ended it"
    return f"{took}, and {top.seconds / total if total > 0 else 0.0:.0%} of that is {subject}."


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


def _advice(run: Analysis, findings: list[Finding]) -> str:
    worthwhile = [it for it in findings if run.matters(it.seconds)]
    if run.gains and not (worthwhile and worthwhile[0].kind == "setup"):
        change = max((run.best_strategy(), "prefetch"), key=lambda name: run.gains[name])
        if run.matters(gain := run.gains[change]):
            option = "prefetch=2" if change == "prefetch" else f"strategy={change!r}"
            return f"Use {option} with evaluate(). That is forecast to save {seconds(gain)}."
    for first in worthwhile[:1]:
        if first.kind == "unaccounted":
            return f"{first._advice} Until then, evalkit cannot tell what would help."
        return f"{first._advice} That could save up to {seconds(first.seconds)}."
    if run.gains:
        return "No other strategy would be much faster, so stay serial."
    return "No change is expected to save much."


def what_would_not_help(run: Analysis, findings: list[Finding]) -> str:
    """The usual remedies that cannot win much here."""
    if run.forecaster is None or any(it.kind == "unaccounted" for it in findings):
        return ""
    limits = {
        "Background metrics": run.forecaster.scoring.wall,
        "Prefetching": run.ledger.seconds["data"],
    }
    if not any(lane.kind == "gpu" for lane in run.record.lanes):  # else its time is the device's
        limits["A faster model"] = run.ledger.seconds["predict"]
    unseen = SAMPLE_SECONDS if run.record.frames else 0.0  # what the sampler could miss
    small = {remedy: limit or unseen for remedy, limit in limits.items() if not run.matters(limit)}
    return " ".join(
        f"{remedy} would save "
        + ("less than 1 ms." if most < 1e-3 else f"at most {seconds(most)}.")
        for remedy, most in small.items()
    )
