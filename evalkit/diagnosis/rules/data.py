"""Loading batches, and building their targets."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.diagnosis.hotspots import location
from evalkit.diagnosis.rules.batches import has_small_batches
from evalkit.timing.phases import LOADER_START, Wait


@rule("loader-startup")
def loader_startup(run: Analysis) -> Iterator[Finding]:
    if run.matters(waited := run.ledger.warm_up("data")) and waited > 0.05:
        fix = run.fixes.persistent_workers()
        starts = max(1, sum(entry.calls for entry in run.ledger.entries_in(LOADER_START)))
        yield found(
            waited,
            f"Starting the loader takes {seconds(waited)} in all ({counted(starts, 'start')}).",
            f"Keep the loader between epochs, with {fix} if it has workers.",
            "Fewer workers also start faster.",
            fix=fix if run.record.loader_workers else "",
            starts=starts,
        )


@rule("starved")
def starved(run: Analysis) -> Iterator[Finding]:
    ledger, record = run.ledger, run.record
    waited = ledger.seconds["data"] - ledger.warm_up("data") + ledger.time_in(Wait.empty)
    waited -= run.data_behind_the_gil + run.causes.once("data")
    if not run.matters(waited) or has_small_batches(run):
        return
    line, where, gain = run.line_of("data"), run.where(waited, "data"), run.gains.get("prefetch")
    if hottest := call_tree.hottest(record.worker_samples, record.worker_frames):
        frame, share = hottest
        line = line if frame.library else frame
        name = f"{shortened(frame.function, 80)} ({location(frame.file, frame.line)})"
        where = f"The loader's workers spend {share:.0%} of their time in {name}."
    cache = "", "Make loading faster, or cache the prepared samples from one epoch to the next."
    has_a_loader = any(it.expected is not None for it in record.passes) or not record.passes
    if record.loader_workers or record.feeds:
        (fix, advice), why = cache, "It already loads in the background. More workers may help too."
    elif gain is None:
        (fix, advice), why = run.fixes.prefetch(), "That needs a free core."
    elif run.matters(gain) and gain > waited / 2:
        (fix, advice), why = run.fixes.prefetch(), f"That is forecast to save {seconds(gain)}."
    else:
        (fix, advice), why = cache, f"Prefetching would save about {seconds(max(gain, 0.0))}."
        if has_a_loader and record.machine.cores > 2:
            fix, workers = run.fixes.loader_workers(min(record.machine.cores, 8))
            why = f"{workers} {why}"
    control = run.control_of("data")
    yield found(
        waited,
        (f"The model waits {seconds(waited)} for data.", where, control.sentence),
        advice,
        why,
        at=line,
        fix=fix,
        option=control.option,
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
            at=line,
        )
