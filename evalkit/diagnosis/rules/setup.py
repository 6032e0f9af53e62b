"""Work before the loop, work that is repeated, and time that is in no phase."""

from collections.abc import Iterator
from pathlib import PurePath

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.diagnosis.hotspots import mostly_at, quoted
from evalkit.diagnosis.ledger import NOT_VALIDATION
from evalkit.timing.record import STANDARD_PHASES, TRAINING, UNACCOUNTED, Frame, Repeats


@rule("setup")
def setup(run: Analysis) -> Iterator[Finding]:
    ledger = run.ledger
    scorers = ledger.seconds["scorer-init"]
    other = 0.0 if ledger.seconds.get(TRAINING) else run.other_setup  # else it is training's
    if not run.matters(scorers + other):
        return
    if scorers > other:
        line = run.line_of("scorer-init")
        advice, more = "Build the scorers once, and reset() them between epochs.", ""
    else:
        known = (*STANDARD_PHASES, *NOT_VALIDATION)
        line = run.line_of(*(phase for phase in ledger.seconds if phase not in known))
        advice = "If the set-up runs before every validation, do it once and keep the result."
        more = "If it only loads the model or the data, it cannot be avoided."
    loop = ledger.stages()["in"]
    yield found(
        scorers + other,
        f"Set-up before the first batch takes {seconds(scorers + other)}{mostly_at(line)}. The "
        f"loop takes {seconds(loop)}. A faster model or fewer batches would not shorten set-up.",
        advice,
        more,
        at=line,
        scorer_seconds=scorers,
        other_seconds=other,
        loop_seconds=loop,
    )


def _repeats_by_line(run: Analysis) -> Iterator[tuple[Frame, set[str], list[Repeats]]]:
    """Each line of the validation that repeats something, with the phases that it runs in."""
    by_line: dict[Frame, list[Repeats]] = {}
    for repeats in run.record.repeats:
        if line := run.blame.frame(repeats.stack):
            by_line.setdefault(line, []).append(repeats)
    for line, group in by_line.items():
        phases = {hotspot.phase for hotspot in run.blame.hotspots if hotspot.frame == line}
        if phases.isdisjoint(NOT_VALIDATION):
            yield line, phases, group


def _repeated_time(group: list[Repeats], spent: float) -> tuple[int, int, float]:
    """How often it happened, how often that was a repeat, and the repeats' seconds."""
    times, again = sum(it.times for it in group), sum(it.again for it in group)
    most = sum(spent if it.most_seconds is None else it.most_seconds for it in group)
    return times, again, min(spent * again / times, most)


@rule("repeated-read")
def repeated_read(run: Analysis) -> Iterator[Finding]:
    for line, _, group in _repeats_by_line(run):
        if files := [it for it in group if it.kind == "file"]:
            times, again, wasted = _repeated_time(files, spent := run.blame.seconds_at(line))
            if run.matters(wasted):
                name = shortened(PurePath(files[0].subject).name, 60)
                yield found(
                    wasted,
                    f"{quoted(line)} takes {seconds(spent)}, and opens a file "
                    f"{counted(times, 'time')}. Of those, {again:,} open one that was read before, "
                    f"such as {name}.",
                    "Read each file once, and pass on what you need from it.",
                    at=line,
                    opens=times,
                    repeats=again,
                    example=files[0].subject,
                )


@rule("repeated-build")
def repeated_build(run: Analysis) -> Iterator[Finding]:
    for line, phases, group in _repeats_by_line(run):
        # Objects that are built while batches are handled are most likely the batches.
        if any(it.kind == "file" for it in group) or not phases <= {"scorer-init", UNACCOUNTED}:
            continue
        times, _, wasted = _repeated_time(group, spent := run.blame.seconds_at(line))
        for_each_batch = "scorer-init" not in phases and times >= run.ledger.batches > 1
        if run.matters(wasted) and not for_each_batch:
            yield found(
                wasted,
                f"{quoted(line)} builds {shortened(group[0].subject, 60)} at least {times} times, "
                f"in {seconds(spent)}.",
                "Build it once, and keep it from one epoch to the next.",
                "If the objects differ, do the work that they share once.",
                at=line,
                builds=times,
                built=group[0].subject,
            )


@rule("unaccounted")
def unaccounted(run: Analysis) -> Iterator[Finding]:
    unknown = run.ledger.seconds[UNACCOUNTED] - run.other_setup
    if run.matters(unknown / 2) and (top := run.blame.top(UNACCOUNTED)):
        yield found(
            unknown,
            f"{seconds(unknown)} is in no known phase. The slowest such line is "
            f"{quoted(top.frame)}, at about {seconds(min(top.seconds, unknown))}.",
            "Put the untimed code in a `timed` phase.",
            "If it computes a metric, use `with timed.accumulate:` to get a forecast for it. To "
            "look inside it, use lines=.",
            at=top.frame,
            fix="with evalkit.timed.accumulate:",
            line_seconds=min(top.seconds, unknown),
        )
