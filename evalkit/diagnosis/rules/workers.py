"""Workers that keep the loop waiting."""

from collections.abc import Iterator

from evalkit.base.libraries import METRIC_LIBRARIES, within
from evalkit.base.text import counted, seconds
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, found, rule
from evalkit.diagnosis.ledger import NOT_VALIDATION
from evalkit.diagnosis.places import parts
from evalkit.timing.phases import Wait
from evalkit.timing.record import CALLER, IMPORTS, Scoring

_POOLS = ("multiprocessing", "concurrent.futures")


def _working(run: Analysis) -> float:
    """The workers' seconds, summed."""
    entries = run.ledger.entries
    return sum(it.seconds for it in entries if it.lane != CALLER and it.label.phase == "accumulate")


def _first_batches(run: Analysis) -> float:
    """How long the loop waited because a worker's first batch was slow, as it is with an import."""
    ledger = run.ledger
    lanes = [at for at, lane in enumerate(run.record.lanes) if lane.kind in ("thread", "process")]
    longest = max((ledger.warm_up("accumulate", lane) for lane in lanes), default=0.0)
    return min(longest, ledger.time_in(Wait.full, Wait.drain))


def _gil_contention(run: Analysis) -> tuple[float, float] | None:
    """If it matters: how long worker threads hold the GIL, and how much of it they work."""
    ledger, scoring = run.ledger, run.record.scoring
    if scoring is None or not scoring.workers or scoring.strategy != "thread":
        return None
    waiting = [*ledger.entries_in(Wait.full, Wait.drain), *ledger.of("predict")]
    held = ledger.gil_seconds(waiting) + run.data_behind_the_gil
    stake = min(_working(run), held)
    mostly = held > 0.6 * min(_working(run), ledger.validation)
    return (held, stake) if mostly and run.matters(stake / 2) else None


@rule("gil")
def gil(run: Analysis) -> Iterator[Finding]:
    if contention := _gil_contention(run):
        held, stake = contention
        yield found(
            stake,
            f"The worker threads hold the GIL for about {seconds(held)}, which slows the loop.",
            "Use strategy='process'.",
            fix="strategy='process'",
            during=parts(Wait.full, Wait.drain),
            held=held,
        )


@rule("backlog")
def backlog(run: Analysis) -> Iterator[Finding]:
    ledger, scoring = run.ledger, run.record.scoring
    if scoring is None or not scoring.workers or _gil_contention(run):
        return
    full, at_the_end = ledger.time_in(Wait.full), ledger.time_in(Wait.drain)
    last_batch = _working(run) / max(ledger.batches, 1)  # which is always waited for
    if run.matters(waited := full + at_the_end - last_batch - _first_batches(run)):
        fix, advice, more = _remedy(scoring, run.record.machine.cores)
        yield found(
            waited,
            (
                f"The loop waits {seconds(full + at_the_end)} for the metric workers.",
                f"Their queue is full for {seconds(full)} of that, and the rest is at the end.",
            ),
            advice,
            f"{more} A larger max_bytes only moves the wait to compute().".strip(),
            fix=fix or NoFix.EDIT,
            during=parts(Wait.full, Wait.drain),
            waited_for_room=full,
            waited_at_end=at_the_end,
        )


def _remedy(scoring: Scoring, cores: int) -> tuple[str, str, str]:
    """The fix, the advice and a remark."""
    if scoring.in_order and not scoring.mergeable:
        if all(within(scoring.kinds.get(it, ""), METRIC_LIBRARIES) for it in scoring.in_order):
            advice = "Pass the members of a collection as separate metrics, or use a built-in one."
            return "", advice, "A library's metric that cannot merge gets one worker."
        advice = "Give the metric a merge(), and a reset() that empties it, to use several workers."
        return "", advice, ""
    # Brief holds of the GIL are too short for the sampler to see.
    threads = scoring.strategy == "thread"
    more = "If the metric makes many small calls, try strategy='process' first." if threads else ""
    if scoring.workers < cores:
        return f"workers={cores}", f"Raise workers from {scoring.workers} towards {cores}.", more
    fix = "strategy='process'" if threads else ""
    return fix, "Every core has a worker, so use a faster metric or more cores.", more


@rule("worker-startup")
def worker_startup(run: Analysis) -> Iterator[Finding]:
    if run.matters(waited := run.ledger.time_in(Wait.start)) and waited > 0.5:
        yield found(
            waited,
            (
                f"Starting processes takes {seconds(waited)}, mostly to import libraries.",
                "On Linux, only the first start is this slow.",
            ),
            "If you validate only once, use strategy='serial' or 'thread', without devices=.",
            fix=NoFix.ONCE,
            during=parts(Wait.start),
        )
    if run.matters(waited := _first_batches(run)) and waited > 0.5:
        yield found(
            waited,
            f"A worker's first batch is {seconds(waited)} slower than its others.",
            "Keep one AsyncEvaluator for all epochs, so that its workers warm up only once.",
            "The usual cause is a library that the metric imports on first use.",
            fix=NoFix.ONCE,
            during=parts(Wait.full, Wait.drain),
        )
    yield from _new_pools(run)


def _new_pools(run: Analysis) -> Iterator[Finding]:
    """A process pool of the program's own, which is started during validation."""
    record = run.record
    starts = [it for it in record.repeats if it.kind == "process"]
    spawned = any(it.subject != "fork" for it in starts)
    spent = 0.0
    for sample in (it for it in record.samples if it.phase not in NOT_VALIDATION and starts):
        frames = [record.frames[index] for index in sample.stack]
        pools = [it.function for it in frames if within(it.module, _POOLS)]
        loading = any(within(it.module, ("torch.utils.data",)) for it in frames)
        # A forked worker is ready at once. A spawned one first imports the script again.
        if not loading and (
            any(it.endswith(("__init__", ".start")) for it in pools) or (spawned and pools)
        ):
            spent += sample.seconds
    # Only a script's profile has seen all of its imports.
    if spawned and record.entry == "script" and (imports := run.ledger.time(IMPORTS.phase)):
        spent = min(spent, imports * max(len(record.passes), 1))
    if run.matters(spent):
        most = max(starts, key=lambda it: it.times)
        yield found(
            spent,
            f"Validation starts {counted(sum(it.times for it in starts), 'process', 'processes')}, "
            f"and waits {seconds(spent)} while they start.",
            "Start the process pool once and keep it, or do small jobs in this process.",
            fix=NoFix.EDIT,
            at=run.blame.frame(most.stack),
            method=most.subject,
        )
