"""Rules that find one resource waiting for another."""

import re
import statistics
from collections.abc import Iterator

from evalkit.base.text import counted, seconds, shortened
from evalkit.report.finding import Evidence, Finding
from evalkit.report.hotspots import quoted
from evalkit.timing.record import CALLER, UNACCOUNTED, Scoring
from evalkit.timing.roles import METRIC_LIBRARIES, within

_READS_THE_DEVICE = re.compile(r"\.(item|cpu|tolist|numpy)\(|synchronize\(")


def slow_metric(evidence: Evidence) -> Iterator[Finding]:
    model = evidence.model
    if model is None or not model.metrics or not evidence.matters(spent := model.scoring.wall):
        return
    name, work = max(model.metrics.items(), key=lambda item: item[1].wall)
    most = f" ({shortened(name, 60)}: {seconds(work.wall)})" if name else ""
    lead = f"Metrics take {seconds(spent)} on the calling thread{most}{evidence.at('accumulate')}."
    strategy = evidence.best_strategy()
    if evidence.matters(gain := evidence.gains[strategy]):
        threads_fail = evidence.gains["thread"] < gain / 2 and model.scoring.gil > spent / 2
        why = " They hold the GIL, so threads would gain much less." * threads_fail
        one = " It has no merge(), so it would get one worker." * (
            evidence.record.scoring is not None and name in model.replayed()
        )
        yield Finding(
            "slow-metric",
            gain,
            f"{lead} Run them in the background with strategy={strategy!r}, in evaluate() or an "
            f"AsyncEvaluator.{why}{one}",
        )
    elif evidence.matters(spent / 3) and spent > 0.1:
        yield Finding(
            "slow-metric",
            max(gain, 0.0),
            f"{lead} Workers would gain little here, with {counted(model.cores, 'core')} and the "
            "cost of handing batches over. Make the metric itself cheaper: lines= shows where.",
        )


def data(evidence: Evidence) -> Iterator[Finding]:
    ledger, record = evidence.ledger, evidence.record
    starts = sum(entry.calls for entry in ledger.of("data", "start-up"))
    start_up = ledger.warm_up("data")
    if evidence.matters(start_up):
        yield Finding(
            "loader-startup",
            start_up,
            f"The loader takes {seconds(start_up)} to get going, "
            f"over {counted(max(starts, 1), 'start')}. "
            "With DataLoader workers, pass persistent_workers=True and keep the loader between "
            "epochs, or use fewer workers for so short a run.",
        )
    starved = ledger.seconds["data"] - start_up + ledger.time("wait", "queue empty")
    if evidence.matters(starved):
        gain = evidence.gains.get("prefetch", 0.0)
        if evidence.matters(gain):
            change = f"prefetch=2, or evalkit.prefetch(loader), is forecast to win {seconds(gain)}"
        elif record.loader_workers or record.feeds:
            change = "It loads in the background already, so add workers or cache the decoded data"
        elif not evidence.gains:
            change = "Try prefetch=2, or evalkit.prefetch(loader), if a core is free for it"
        else:
            change = "Prefetching would gain little, so cache decoded data or load in processes"
        yield Finding(
            "starved",
            starved,
            f"The model waits {seconds(starved)} for data{evidence.at('data')}. {change}. A run on "
            "evalkit.replay(loader) measures the most that faster loading could win.",
        )


def host_syncs(evidence: Evidence) -> Iterator[Finding]:
    ledger, lanes = evidence.ledger, evidence.record.lanes
    devices = [at for at, lane in enumerate(lanes) if lane.kind == "gpu" and ":" in lane.name[:5]]
    reads = [
        hotspot
        for hotspot in evidence.blame.hotspots
        if hotspot.phase == UNACCOUNTED and _READS_THE_DEVICE.search(hotspot.frame.source)
    ]
    waited = ledger.time("wait", "device") + sum(hotspot.seconds for hotspot in reads)
    if not devices or ledger.loop is None:
        return
    # Without the waits the host could run ahead, but only into time that the device is idle for.
    idle = ledger.stages()["in"] - sum(ledger.lane_seconds(devices[0]).values())
    if evidence.matters(gain := min(waited, idle)):
        where = f", as at {quoted(reads[0].frame)}" if reads else ""
        yield Finding(
            "host-sync",
            gain,
            f"The host waits {seconds(waited)} for the GPU{where}, and the GPU then idles for "
            f"{seconds(idle)}. Keep .item() and .cpu() out of the loop: use strategy='gpu', or "
            "'thread' or 'process', which copy outputs without waiting.",
        )


def backlog(evidence: Evidence) -> Iterator[Finding]:
    ledger, record, scoring = evidence.ledger, evidence.record, evidence.record.scoring
    if scoring is None or not scoring.workers:
        return
    full, finishing = ledger.time("wait", "backlog full"), ledger.time("wait", "workers finishing")
    working = sum(
        e.seconds for e in ledger.entries if e.lane != CALLER and e.label.phase == "accumulate"
    )
    last_batch = working / max(ledger.batches, 1)  # which is always waited for
    waited = full + finishing - last_batch
    loads = ledger.loads
    contended = sum(
        entry.seconds * (loads[entry.code].gil or 0.0)
        for entry in ledger.entries
        if entry.lane == CALLER and entry.code in loads and loads[entry.code].cores < 1.3
        if entry.label.name in ("backlog full", "workers finishing")
        or entry.label.phase == "predict"
    )
    threads = scoring.strategy == "thread"
    holds_the_gil = threads and contended > 0.6 * min(working, ledger.validation)
    if holds_the_gil and evidence.matters(gain := min(working, contended) / 2):
        yield Finding(
            "gil",
            gain,
            f"The worker threads hold the GIL for about {seconds(contended)}, so they take turns "
            "with each other and with the model. Use strategy='process'.",
        )
    elif evidence.matters(waited):
        yield Finding(
            "backlog",
            waited,
            f"The workers fall behind: the loop waits {seconds(full)} on a full backlog and "
            f"{seconds(finishing)} at the end. {_backlog_remedy(scoring, record.machine.cores)} "
            "A larger max_bytes only moves the wait.",
        )


def _backlog_remedy(scoring: Scoring, cores: int) -> str:
    if scoring.replayed and not scoring.spread:
        if all(within(scoring.kinds.get(it, ""), METRIC_LIBRARIES) for it in scoring.replayed):
            return (
                "A library's metric that cannot merge gets one worker. Pass the members of a "
                "collection as separate metrics, or use a built-in one."
            )
        return "Give the metric a merge() method, so that it can use several workers."
    if scoring.workers < cores:
        remedy = f"Raise workers from {scoring.workers} towards {cores}."
    else:
        remedy = "Every core has a worker, so it takes a faster metric or more cores."
    if scoring.strategy == "thread":  # brief holds of the GIL are too short for the sampler to see
        remedy += (
            " If the metric makes many small calls, threads get in each other's way: try "
            "strategy='process' first."
        )
    return remedy


def worker_start(evidence: Evidence) -> Iterator[Finding]:
    if evidence.matters(waited := evidence.ledger.time("wait", "worker start-up")) and waited > 0.5:
        yield Finding(
            "worker-startup",
            waited,
            f"Starting processes takes {seconds(waited)}, mostly to import libraries. On Linux "
            "only the first start pays that. For one short run, stay in this process.",
        )


def stragglers(evidence: Evidence) -> Iterator[Finding]:
    ledger = evidence.ledger
    ranks = {
        lane.name: {p: s for p, s in ledger.lane_seconds(at).items() if p != "wait"}
        for at, lane in enumerate(evidence.record.lanes)
        if lane.kind == "rank" or (lane.kind == "caller" and lane.name.startswith("rank"))
    }
    if len(ranks) < 2:
        return
    busy = {name: sum(phases.values()) for name, phases in ranks.items()}
    slowest, even = max(busy, key=lambda name: busy[name]), statistics.mean(busy.values())
    gain = busy[slowest] - even
    if gain >= max(0.02, 0.2 * busy[slowest]):
        phases = ranks[slowest]
        usual = {p: statistics.mean(other.get(p, 0.0) for other in ranks.values()) for p in phases}
        phase = max(phases, key=lambda name: phases[name] - usual[name])
        yield Finding(
            "straggler",
            gain,
            f"{shortened(slowest, 40)} works for {seconds(busy[slowest])} against a mean of "
            f"{seconds(even)}, with the excess mostly in {shortened(phase, 40)}, and the others "
            "wait for it. Use smaller batches, or sort the samples by cost so that each turn is "
            "even.",
        )
