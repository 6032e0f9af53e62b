"""Loading batches, and building their targets."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, found, rule
from evalkit.diagnosis.hotspots import location
from evalkit.diagnosis.options import named
from evalkit.diagnosis.places import Place, parts
from evalkit.diagnosis.rules.batches import has_small_batches
from evalkit.timing.phases import LOADER_START, Wait
from evalkit.timing.record import Option

_READERS = 4


def _loading_is_idle(run: Analysis) -> bool:
    """Whether most of a DataLoader's time uses no core."""
    loads, entries = run.ledger.loads, run.ledger.of("data")
    fetches = (it for it in entries if it.label.source != "sampled" and it.code in loads)
    idle = sum(it.seconds * max(1 - loads[it.code].cores, 0) for it in fetches)
    return idle > run.ledger.seconds["data"] / 2


def _workers(run: Analysis) -> Option | None:
    count, has_a_loader = run.record.loader_workers, any(it.expected for it in run.record.passes)
    plain = Option("DataLoader", "num_workers", str(count), "named") if has_a_loader else None
    return run.options.with_value("workers", count) or plain


@rule("loader-startup")
def loader_startup(run: Analysis) -> Iterator[Finding]:
    if run.matters(waited := run.ledger.warm_up("data")) and waited > 0.05:
        fix = run.fixes.persistent_workers()
        starts = max(1, sum(entry.calls for entry in run.ledger.entries_in(LOADER_START)))
        workers, cores = _workers(run), run.record.machine.cores
        advice = f"Keep the loader between epochs, with {fix} if it has workers."
        if run.record.loader_workers > cores and starts == 1:
            fix = run.fixes.loader_workers(cores, workers).fix
            advice = f"Start no more workers than there are cores, with {fix}."
        yield found(
            waited,
            f"Starting the loader takes {seconds(waited)} in all ({counted(starts, 'start')}).",
            advice,
            f"Fewer workers start faster, and it has {named(workers)}."
            if workers and run.record.loader_workers
            else "",
            fix=fix or NoFix.OPTION if run.record.loader_workers else NoFix.EDIT,
            during=parts(LOADER_START),
            option=workers if run.record.loader_workers else None,
            starts=starts,
        )


@rule("starved")
def starved(run: Analysis) -> Iterator[Finding]:
    ledger, record = run.ledger, run.record
    waited = ledger.seconds["data"] - ledger.warm_up("data") + ledger.time_in(Wait.empty)
    waited -= run.data_behind_the_gil + run.causes.once("data")
    waited = min(waited, run.idle_seconds) if ledger.devices else waited
    if not run.matters(waited) or has_small_batches(run):
        return
    line, where, gain = run.line_of("data"), run.where(waited, "data"), run.gains.get("prefetch")
    if hottest := call_tree.hottest(record.worker_samples, record.worker_frames):
        frame, share = hottest
        line = line if frame.library else frame
        name = f"{shortened(frame.function, 80)} ({location(frame.file, frame.line)})"
        where = f"The loader's workers spend {share:.0%} of their time in {name}."
    workers, cores = _workers(run), record.machine.cores
    cache = "", "Make loading faster, or cache the prepared samples from one epoch to the next."
    has_a_loader = any(it.expected is not None for it in record.passes) or not record.passes
    if record.loader_workers or record.feeds:
        (fix, advice), why = cache, "It already loads in the background."
        if 0 < record.loader_workers < cores - 1:
            fix = run.fixes.loader_workers(min(2 * record.loader_workers, cores), workers).fix
            why = f"{why} More workers may help too."
    elif gain is None:
        (fix, advice), why = run.fixes.prefetch(), "That needs a free core."
    elif run.matters(gain) and gain > waited / 2:
        (fix, advice), why = run.fixes.prefetch(), f"That is forecast to save {seconds(gain)}."
    elif has_a_loader and _loading_is_idle(run):
        fix, advice = run.fixes.loader_workers(_READERS, workers)
        why = "Loading mostly waits, as for a disk, so workers need no free cores."
    else:
        saved = f"about {seconds(gain)}" if run.matters(gain) else "little"
        (fix, advice), why = cache, f"Prefetching would save {saved}."
        if has_a_loader and cores > 2:
            fix, in_workers = run.fixes.loader_workers(min(cores, 8), workers)
            why = f"{in_workers} {why}"
    control = run.control_of("data")
    yield found(
        waited,
        (f"The model waits {seconds(waited)} for data.", where, control.sentence),
        advice,
        why,
        at=line,
        fix=fix or (NoFix.STALE if advice == cache[1] else NoFix.NAMES),
        during=parts(Wait.empty) if record.feeds else Place("data"),
        option=workers if "workers=" in fix else control.option,
        prefetch_gain=gain,
    )


@rule("slow-truth")
def slow_truth(run: Analysis) -> Iterator[Finding]:
    if run.matters(spent := run.ledger.seconds["truth"] - run.causes.explain("truth")):
        line = run.line_of("truth")
        yield found(
            spent,
            (f"Building targets takes {seconds(spent)}.", run.where(spent, "truth")),
            "Build the targets once and cache them, since they do not depend on the model.",
            "Or move the work into the metric's worker, with metrics.Apply(fn, metric).",
            fix=NoFix.STALE,
            during=Place("truth"),
            at=line,
        )
