"""Loading batches, and building their targets."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.diagnosis.hotspots import mostly_at
from evalkit.timing.phases import LOADER_START, Wait


@rule("loader-startup")
def loader_startup(run: Analysis) -> Iterator[Finding]:
    if run.matters(waited := run.ledger.warm_up("data")):
        starts = max(1, sum(entry.calls for entry in run.ledger.entries_in(LOADER_START)))
        yield found(
            waited,
            f"The loader takes {seconds(waited)} to start, over {counted(starts, 'start')}.",
            "Keep the loader between epochs, with persistent_workers=True if it has workers.",
            "For so short a run, fewer workers may also do.",
            fix="persistent_workers=True",
            starts=starts,
        )


@rule("starved")
def starved(run: Analysis) -> Iterator[Finding]:
    ledger, record = run.ledger, run.record
    waited = ledger.seconds["data"] - ledger.warm_up("data") + ledger.time_in(Wait.empty)
    if not run.matters(waited):
        return
    line, gain, fix = run.line_of("data"), run.gains.get("prefetch"), ""
    if gain is not None and run.matters(gain):
        fix, advice = "evalkit.prefetch(loader)", "Use prefetch=2, or evalkit.prefetch(loader)."
        why = f"That is forecast to save {seconds(gain)}."
    elif record.loader_workers or record.feeds:
        advice = "Add loader workers, or cache the decoded data."
        why = "It already loads in the background."
    elif gain is None:
        fix, advice = "evalkit.prefetch(loader)", "Try prefetch=2, or evalkit.prefetch(loader)."
        why = "That needs a free core."
    else:
        advice = "Cache the decoded data, or load it in processes."
        why = "Prefetching would save little."
    yield found(
        waited,
        f"The model waits {seconds(waited)} for data{mostly_at(line)}.",
        advice,
        f"{why} To measure the most that faster loading could save, run on evalkit.replay(loader).",
        at=line,
        fix=fix,
        prefetch_gain=gain,
    )


@rule("slow-truth")
def slow_truth(run: Analysis) -> Iterator[Finding]:
    if run.matters(spent := run.ledger.seconds["truth"]):
        line = run.line_of("truth")
        yield found(
            spent,
            f"Building targets takes {seconds(spent)}{mostly_at(line)}. They do not depend on the "
            "model.",
            "Build the targets once, and cache them.",
            "Or move the work into the metric's worker, with metrics.Apply(fn, metric).",
            at=line,
        )
