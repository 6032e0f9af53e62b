"""A run in which no rank makes progress.

`evidence["cause"]` is "uneven", "alone", "worker", "left" or "unknown". Before the first batch,
only a wait in a collective, a loader or a phase is reported.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.base.libraries import METRIC_LIBRARIES, within
from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.hotspots import quoted
from evalkit.timing.record import Frame, Standing

_MOST_GROUPS = 6  # of ranks, each with a sentence
_USUAL = ("barrier", "broadcast", "backward")  # where ranks end up that have gone on
_WORKER = {
    "dead": "has died",
    "stopped": "has been stopped by a signal",
    "idle": "is stuck, and uses no CPU",
    "working": "is at work",
}
_WITHOUT_A_SYNC = {
    "torchmetrics": "If this rank has all the data, build the metric with sync_on_compute=False.",
    "lightning": "Both save_checkpoint and self.log(sync_dist=True) need all ranks. To log "
    "from one, pass rank_zero_only=True instead.",
}


class _Cause(NamedTuple):
    name: str
    culprit: Standing
    advice: str
    more: str = ""
    fix: str = ""


@rule("hang")
def hang(run: Analysis) -> Iterator[Finding]:
    if (stuck := run.record.hang) is None:
        return
    cause, groups = _cause_of(run, stuck.ranks), defaultdict[Standing, list[int]](list)
    for it in sorted(stuck.ranks, key=lambda it: it is not cause.culprit):
        groups[replace(it, rank=0)].append(it.rank)
    seen = [_sentence(it, sorted(ranks) if stuck.ranks[1:] else []) for it, ranks in groups.items()]
    yield found(
        0.0,
        (
            f"There has been no progress for {seconds(stuck.seconds)}. {seen[0]}",
            *seen[1:_MOST_GROUPS],
            "The other ranks are elsewhere." if seen[_MOST_GROUPS:] else "",
        ),
        cause.advice,
        cause.more,
        at=cause.culprit.worker_line or cause.culprit.line,
        fix=cause.fix or NoFix.CAUSE,
        tier=Tier.FATAL,
        cause=cause.name,
        rank=cause.culprit.rank,
        batches=[it.batches for it in stuck.ranks],
    )


def at_work(it: Standing, still: float, has_peers: bool) -> str:
    """For a long batch, which is no finding. It quotes no source, as that may hold a secret."""
    line, worker_line = (one and replace(one, source="") for one in (it.line, it.worker_line))
    bare = replace(it, line=line, worker_line=worker_line)
    sentence = _sentence(bare, [it.rank] if has_peers else [])
    return f"No batch has ended for {seconds(still)}. {sentence} evalkit cannot tell for how long."


def _at(line: Frame | None) -> str:
    return f" at {quoted(line)}" if line else ""


def _sentence(it: Standing, ranks: list[int]) -> str:
    """About ranks that stand alike, or with none about the only process."""
    who, many = f"Rank {ranks[0]}" if ranks else "The loop", len(ranks) > 1
    if many:
        listed = ", ".join(map(str, ranks[:-1][:8]))
        who = f"Ranks {listed} and {ranks[-1] if len(ranks) <= 9 else f'{len(ranks) - 8} more'}"
    has, is_, waits = ("have", "are", "wait") if many else ("has", "is", "waits")
    if it.state == "silent":
        return f"{who} {is_} silent: ended, frozen, or not under hang_after."
    through = f", which {shortened(it.through, 40)} calls," if it.through else ""
    doing = {
        "collective": f"{waits} in {shortened(it.call, 40)}{through}",
        "device": f"{is_} in one call that may be waiting for the GPU,",
        "idle": f"{waits} without using the CPU",
        "left": f"{has} left the profile{f' with {shortened(it.call, 40)}' if it.call else ''}",
    }.get(it.state, f"{is_} at work")
    if it.worker is not None:
        worker = f"Worker {it.worker} {_WORKER.get(it.worker_state, '')}{_at(it.worker_line)}"
        return f"{who} {has} had {_batches(it)}, and {waits} for a loader{_at(it.line)}. {worker}."
    return f"{who} {has} had {_batches(it)}, and {f'{doing}{_at(it.line)}'.rstrip(',')}."


def _batches(it: Standing) -> str:
    kind = "training " if it.trains else ""
    return counted(it.batches, f"{kind}batch", f"{kind}batches")


def _cause_of(run: Analysis, ranks: tuple[Standing, ...]) -> _Cause:
    def first(*states: str) -> Standing | None:
        return next((it for it in ranks if it.state in states), None)

    waiting = [it for it in ranks if it.state == "collective"]
    if loading := first("loader"):
        return _of_a_worker(loading)
    if failed := next((it for it in ranks if it.state == "left" and it.call and waiting), None):
        advice = "Mend that error, and let an error end the whole job, as the others cannot go on."
        return _Cause("left", failed, advice)
    if waiting and (cause := _uneven(run, ranks, waiting) or _alone(ranks, waiting)):
        return cause
    if waiting and (gone := first("left", "silent")):
        advice = "Keep every rank running until all have made the same collectives."
        more = "evalkit cannot see whether it is still at work outside the profile."
        if gone.state == "silent":
            more = "If a rank has ended, its own log has the reason."
        return _Cause("left", gone, advice, more)
    if other := first("idle", "device"):
        what = "a long kernel" if other.state == "device" else "something slow, such as a network"
        advice = f"Look at that line: evalkit cannot tell if it is stuck, or waits for {what}."
        return _Cause("unknown", other, advice)
    advice = "Check the network, and that all ranks pass the same shapes, dtypes and group."
    more = "The ranks are in the same call, so evalkit cannot tell why it does not end."
    return _Cause("unknown", ranks[0], advice, more)


def _of_a_worker(it: Standing) -> _Cause:
    if it.worker_state == "dead":
        advice = "Run with num_workers=0 to see its error, and check for a lack of memory."
        return _Cause("worker", it, advice, fix="num_workers=0")
    if it.worker_state == "stopped":
        return _Cause("worker", it, "Find what has stopped it, and resume it with `kill -CONT`.")
    more = (
        "If it waits for a lock or a connection from before the fork, open that in the worker, or "
        "pass multiprocessing_context='spawn'. The DataLoader's timeout= makes this an error."
    )
    return _Cause("worker", it, "Find what that call waits for, and give it a time limit.", more)


def _uneven(run: Analysis, ranks: tuple[Standing, ...], waiting: list[Standing]) -> _Cause | None:
    """One rank waits inside a loop that another has been through."""
    ahead = max(waiting, key=lambda it: (it.in_the_loop, it.batches))
    gone = (it for it in ranks if not it.in_the_loop and it.state != "silent")
    done = [it for it in gone if it.batches and it.trains == ahead.trains]
    if not ahead.in_the_loop or not done:
        return None
    if not any(it.batches < ahead.batches and not it.has_more for it in done):
        return _of_a_skip(ahead, done)
    if ahead.trains:
        advice = "Give all ranks equally many training batches, as DistributedSampler does."
        return _Cause("uneven", ahead, advice, "Or train inside `with model.join():`.")
    without = f"call {shortened(ahead.call, 40)} only after the loop"
    if ahead.call == "DistributedDataParallel":
        without = "call the model's .module, which needs no other rank"
    elif ahead.through:
        without = "sync or log only after the loop"
    return _Cause(
        "uneven",
        ahead,
        f"Share the whole dataset out with evalkit.shard(loader), and {without}.",
        "The ranks have different numbers of batches, so a collective for each batch can never "
        "end. Padding would end it too, but would count some samples twice.",
        run.fixes.shard(),
    )


def _of_a_skip(waiting: Standing, done: list[Standing]) -> _Cause:
    advice = "Make that call on every rank for every batch, or only after the loop."
    if early := next((it for it in done if it.has_more), None):
        more = f"Rank {early.rank} has left the loop early, as after a break, a return or an error."
        return _Cause("left", waiting, advice, more)
    more = f"Rank {done[0].rank} has skipped it, as with a `continue` or a test of the rank."
    return _Cause("alone", waiting, advice, f"{more} {_without_a_sync(waiting)}".rstrip())


def _without_a_sync(it: Standing) -> str:
    return _WITHOUT_A_SYNC.get(it.through.removeprefix("pytorch_"), "")


def _alone(ranks: tuple[Standing, ...], waiting: list[Standing]) -> _Cause | None:
    """Some ranks make a call that the others have passed by."""

    def beside(one: Standing) -> int:
        return sum((it.call, it.line) == (one.call, one.line) for it in waiting)

    def is_usual(one: Standing) -> bool:
        return one.call.startswith(_USUAL) and not is_a_metrics(one)

    def is_a_metrics(one: Standing) -> bool:
        return within(one.through, METRIC_LIBRARIES)

    odd = min(waiting, key=lambda it: (is_usual(it), beside(it), not is_a_metrics(it)))
    elsewhere = [it for it in ranks if it not in waiting]
    # Or else the others are only held up on their way to it.
    is_passed_by = beside(odd) < len(waiting) or (
        odd.through and any(not it.in_the_loop and it.state != "silent" for it in elsewhere)
    )
    if not is_passed_by:
        return None
    more = f"It needs all ranks, and only {beside(odd)} of {len(ranks)} got there."
    advice = "Make that call on every rank, and only print or save its result on one."
    if odd.call == "DistributedDataParallel":
        advice = "To validate on one rank, call the model's .module, which needs no other."
    return _Cause("alone", odd, advice, f"{more} {_without_a_sync(odd)}".rstrip())
