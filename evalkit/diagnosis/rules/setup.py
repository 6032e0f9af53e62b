"""Work before the loop, work that is repeated, and time that is in no phase."""

from collections.abc import Iterator
from pathlib import PurePath

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.hotspots import Blame, quoted
from evalkit.diagnosis.ledger import NOT_VALIDATION
from evalkit.diagnosis.places import Place
from evalkit.timing.record import (
    SAMPLE_SECONDS,
    STANDARD_PHASES,
    TRAINING,
    UNACCOUNTED,
    Frame,
    Repeats,
    Stack,
)

_IF_UNCHANGED = "A cache keeps the score only if nothing changes the result or the file."


@rule("setup")
def setup(run: Analysis) -> Iterator[Finding]:
    ledger = run.ledger
    scorers = ledger.seconds["scorer-init"] - run.causes.explain("scorer-init")
    other = 0.0 if ledger.seconds.get(TRAINING) else run.other_setup  # else it is training's
    if not run.matters(scorers + other):
        return
    own = [phase for phase in ledger.seconds if phase not in (*STANDARD_PHASES, *NOT_VALIDATION)]
    phases, loop = ["scorer-init"] if scorers > other else own, ledger.stages()["in"]
    named = [
        it for it in ledger.of("scorer-init") if it.label.name or it.label.source == "explicit"
    ]
    if sum(it.seconds for it in named) > (scorers + other) / 2:
        advice, more = "Build the scorers once, and reset() them between epochs.", ""
    else:
        advice = "Do the set-up once, and keep its result from one validation to the next."
        more = "If it only loads the model or the data, it cannot be avoided."
    control = run.control_of(*phases)
    yield found(
        scorers + other,
        (
            f"Set-up before the first batch takes {seconds(scorers + other)}, "
            f"and the loop {seconds(loop)}.",
            run.where(scorers + other, *phases),
            control.sentence,
        ),
        advice,
        more,
        fix=NoFix.STALE,
        during=None if run.line_of(*phases) else Place(next(iter(phases), None)),
        at=run.line_of(*phases),
        option=control.option,
        tier=Tier.OPEN,
        loop_seconds=loop,
    )


def _repeats_by_line(run: Analysis) -> Iterator[tuple[Frame, dict[str, float], list[Repeats]]]:
    """Each line of the validation that repeats something, with its seconds by phase."""
    by_line: dict[tuple[Blame, Frame], list[Repeats]] = {}
    for repeats in run.record.repeats:
        own = run.blame.frame(repeats.stack)
        # A line that starts a library's whole validation says nothing of what is repeated.
        starts_it = own is None or "predict" in run.blame.phases_at(own)
        blame = run.blame.deep if starts_it else run.blame
        if line := blame.frame(repeats.stack):
            by_line.setdefault((blame, line), []).append(repeats)
    for (blame, line), group in by_line.items():
        phases = blame.phases_at(line)
        if phases.keys().isdisjoint(NOT_VALIDATION):
            yield line, phases, group


def _place(run: Analysis, line: Frame, repeats: Repeats) -> tuple[Frame, str]:
    """The user's line, and a sentence that names it if `line` is a library's."""
    own = run.blame.frame(repeats.stack) if line.library else None
    return (own, f"It is reached from {quoted(own)}.") if own else (line, "")


def _time_under(run: Analysis, repeats: Repeats) -> float:
    def lines(stack: Stack) -> list[Frame]:
        return [run.record.frames[at] for at in stack[: len(repeats.stack)]]

    return sum(it.seconds for it in run.record.samples if lines(it.stack) == lines(repeats.stack))


def _repeated_time(group: list[Repeats], spent: float) -> tuple[int, int, float]:
    """How often it happened, how often that was a repeat, and the repeats' seconds."""
    times, again = sum(it.times for it in group), sum(it.again for it in group)
    most = sum(spent if it.most_seconds is None else it.most_seconds for it in group)
    return times, again, min(spent * again / times, most)


def _cache_for(run: Analysis, files: list[Repeats]) -> str:
    """A function that also calls the model must run every time."""
    reader, frames = max(files, key=lambda it: it.again).reader, run.record.frames
    callers = {frames[at].function for it in run.record.model_calls for at in it.stack}
    return run.fixes.cached(reader) if reader and reader.rpartition(".")[2] not in callers else ""


@rule("repeated-read")
def repeated_read(run: Analysis) -> Iterator[Finding]:
    for line, phases, group in _repeats_by_line(run):
        if files := [it for it in group if it.kind == "file"]:
            times, again, wasted = _repeated_time(files, spent := sum(phases.values()))
            if run.matters(wasted):
                name = shortened(PurePath(files[0].subject).name, 60)
                example = f", such as {name}" if name else ""  # a saved profile has no name
                (own, reached), fix = _place(run, line, files[0]), _cache_for(run, files)
                yield found(
                    wasted,
                    (
                        f"{quoted(line)} opens a file {counted(times, 'time')}, "
                        f"in {seconds(spent)}.",
                        f"Of those, {again:,} open one that was read before{example}.",
                        reached,
                    ),
                    "Read each file once, and pass on what you need from it.",
                    _IF_UNCHANGED if fix else "",
                    fix=fix or NoFix.STALE,
                    changes_score=bool(fix),
                    at=own,
                    opens=times,
                    repeats=again,
                    example=files[0].subject,
                )


@rule("repeated-build")
def repeated_build(run: Analysis) -> Iterator[Finding]:
    for line, phases, group in _repeats_by_line(run):
        # Objects that are built while batches are handled are most likely the batches.
        if any(it.kind != "object" for it in group) or phases.keys() - {"scorer-init", UNACCOUNTED}:
            continue
        outermost = min(group, key=lambda it: len(it.stack))
        group = [it for it in group if it.subject == outermost.subject]
        spent = min(sum(phases.values()), sum(_time_under(run, it) for it in group))
        times, _, wasted = _repeated_time(group, spent)
        builds = run.record.frames[outermost.stack[-1]] if outermost.stack else line
        line = builds if builds.library else line
        (own, reached), is_slow = _place(run, line, outermost), spent > 1.5 * times * SAMPLE_SECONDS
        for_each_batch = "scorer-init" not in phases and times >= run.ledger.batches > 1
        if run.matters(wasted) and is_slow and not for_each_batch:
            yield found(
                wasted,
                (
                    f"{quoted(line)} builds {shortened(group[0].subject, 60)} at least {times} "
                    f"times, in {seconds(spent)}.",
                    reached,
                ),
                "Build it once, and keep it from one epoch to the next.",
                "If their arguments must differ, move their common set-up out of the constructor.",
                fix=NoFix.STATE,
                at=own,
                builds=times,
                built=group[0].subject,
            )


@rule("unaccounted")
def unaccounted(run: Analysis) -> Iterator[Finding]:
    unknown = run.ledger.seconds[UNACCOUNTED] - run.other_setup - run.causes.explain(UNACCOUNTED)
    if run.matters(unknown / 2) and (top := run.blame.top(UNACCOUNTED)):
        yield found(
            unknown,
            (f"{seconds(unknown)} is in no known phase.", run.where(unknown, UNACCOUNTED)),
            "Put the untimed code in a `timed` phase, so that it can be diagnosed.",
            "If it computes a metric, `import evalkit` and use `with evalkit.timed.accumulate:`.",
            at=run.line_of(UNACCOUNTED),
            fix="import evalkit\nwith evalkit.timed.accumulate:\n    ...  # the metric",
            during=Place(UNACCOUNTED),
            tier=Tier.OPEN,
            line_seconds=min(top.seconds, unknown),
        )
