"""How long a plain run of the whole data would take, from the profile of a part."""

from collections import defaultdict
from collections.abc import Container

from evalkit.diagnosis.ledger import LOOP_PHASES, Ledger, is_metric
from evalkit.timing.phases import INTERVALS, SAMPLE_NOTES, Wait
from evalkit.timing.record import PROFILER, Record


def projected(record: Record, scale: float, growing: Container[str]) -> float:
    """`growing` names the metrics that collect their data, so that their `compute` grows too."""
    ledger = Ledger(record)
    stages, waits = ledger.stages(), ledger.time_in(Wait.full, Wait.drain)
    computing = sum(it.seconds for it in ledger.of("compute") if it.label.name in growing)
    once = stages["before"] + stages["after"] + (warm_up := _warm_up(ledger))
    in_loop = stages["in"] - warm_up - ledger.time_in(SAMPLE_NOTES, Wait.full)
    once -= ledger.time_in(INTERVALS, Wait.drain) + ledger.time(PROFILER.phase) + computing
    each = max(in_loop, _in_workers(ledger) if waits else 0.0, 0.0) + computing
    return max(once, 0.0) + each * scale


def _warm_up(ledger: Ledger) -> float:
    """What the first batch took beyond the others, which is paid once."""
    by_phase = sum(map(ledger.warm_up, LOOP_PHASES))
    if ledger.record.batches is None or len(rows := ledger.record.batches.rows) < 2:
        return by_phase
    seconds = (rows["end"] - rows["start"]) / 1e9
    sizes = rows["samples"] if rows["samples"].all() else rows["samples"] * 0 + 1
    return max(by_phase, float(seconds[0] - sizes[0] * seconds[1:].sum() / sizes[1:].sum()))


def _in_workers(ledger: Ledger) -> float:
    """They share the work out, but for a metric that has no `merge`. Each warms up once."""
    record, by_metric = ledger.record, defaultdict[str, float](float)
    if record.scoring is None or not record.scoring.workers:
        return 0.0
    rows = record.spans.rows
    for it in ledger.entries:
        if record.lanes[it.lane].kind in ("thread", "process") and is_metric(it.label):
            own = rows["own"][(rows["lane"] == it.lane) & (rows["label"] == it.code)] / 1e9
            warm_up = max(0.0, own[0] - own[1:].mean()) if len(own) > 1 else 0.0
            by_metric[it.label.name] += it.seconds - warm_up
    alone = (by_metric[name] for name in record.scoring.in_order)
    return max(sum(by_metric.values()) / record.scoring.workers, *alone, 0.0)
