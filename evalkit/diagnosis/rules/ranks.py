"""Ranks that wait for another."""

import statistics
from collections.abc import Iterator

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, found, rule
from evalkit.diagnosis.ledger import LOOP_PHASES
from evalkit.diagnosis.places import Place
from evalkit.timing.phases import Wait

STRAGGLER = 1.25  # times the mean of the ranks' working time


@rule("idle-gpus")
def idle_gpus(run: Analysis) -> Iterator[Finding]:
    record, ledger, idle = run.record, run.ledger, run.record.idle_ranks
    spent = sum(ledger.seconds[it] for it in LOOP_PHASES) + ledger.time_in(Wait.device)
    if (
        ledger.batches < 2
        or not record.passes
        or not run.matters(stake := spent * idle / (idle + 1))
    ):
        return
    others = counted(idle, "other GPU" if record.machine.gpu else "other rank")
    fix, advice = run.fixes.every_rank()
    yield found(
        stake,
        (
            f"This rank validates alone for {seconds(spent)}, with {others} idle.",
            "" if record.entry == "script" else "Only ranks that are inside a profile are seen.",
        ),
        advice,
        "evalkit.evaluate(model, loader, metrics, distributed=True) does all of that."
        if record.entry != "evaluate"
        else "",
        at=run.blame.frame(record.passes[-1].stack),
        fix=fix or NoFix.NAMES,
        idle_ranks=idle,
    )


@rule("straggler")
def straggler(run: Analysis) -> Iterator[Finding]:
    lanes = {
        lane.rank: at
        for at, lane in enumerate(run.record.lanes)
        if lane.kind in ("rank", "caller") and lane.rank is not None
    }
    ranks = {
        rank: {p: s for p, s in run.ledger.lane_seconds(at).items() if p != "wait"}
        for rank, at in lanes.items()
    }
    if len(ranks) < 2:
        return
    busy = {rank: sum(phases.values()) for rank, phases in ranks.items()}
    slowest, mean = max(busy, key=lambda rank: busy[rank]), statistics.mean(busy.values())
    if busy[slowest] >= max(mean + 0.02, STRAGGLER * mean):
        phases = ranks[slowest]
        usual = {p: statistics.mean(other.get(p, 0.0) for other in ranks.values()) for p in phases}
        phase = max(phases, key=lambda name: phases[name] - usual[name])
        calls = (it.calls for it in run.ledger.of("predict", lanes[slowest]))
        batches = max(calls, default=0)
        yield found(
            busy[slowest] - mean,
            (
                f"Rank {slowest} works for {seconds(busy[slowest])}, "
                f"and the mean is {seconds(mean)}.",
                f"Its extra time is mostly in {shortened(phase, 40)}, and the others wait for it.",
            ),
            f"It has only {counted(batches, 'batch', 'batches')}, so make its costliest sample "
            "cheaper, or split that into parts."
            if 0 < batches <= 3
            else "Sort the samples by cost, so that the ranks get equal work.",
            "Smaller batches also divide more evenly."
            if run.ledger.samples > run.ledger.batches
            else "",
            fix=NoFix.DATA,
            during=Place(phase, lane=lanes[slowest]),
            rank=slowest,
            phase=phase,
            mean=mean,
        )
