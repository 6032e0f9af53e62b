"""A profile as a `Page`, for the terminal and HTML alike."""

from typing import NamedTuple

from evalkit.base.text import HIDDEN, counted, megabytes, seconds, shortened, visible, visible_lines
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, why_no_fix
from evalkit.diagnosis.ranking import findings_of
from evalkit.diagnosis.verdict import verdict_of, what_would_not_help
from evalkit.report import breakdown, faster
from evalkit.report.table import Page
from evalkit.timing.record import (
    FOLDERS_LEFT_OUT,
    IMPORTS,
    SAMPLE_SECONDS,
    START_UP,
    TRIAL_SECONDS,
    Machine,
    Record,
)


def page_of(record: Record, says_why_no_fix: bool = False) -> Page:
    run = Analysis(record)
    page = page_with(run, findings := findings_of(run))
    if not says_why_no_fix:
        return page
    actions = zip(page.advice, map(action_of, findings), strict=True)
    return page._replace(advice=[(gain, _with_reason(text, it)) for (gain, text), it in actions])


def page_with(run: Analysis, findings: list[Finding]) -> Page:
    advice = [(gain_in_words(it), _with_fix(it)) for it in findings]
    tables, remark = breakdown.tables(run.ledger, run.blame), what_would_not_help(run, findings)
    verdict = verdict_of(run, findings)
    if done := run.record.faster:
        verdict, tables = f"{faster.verdict_of(done)} {verdict}", [*tables, *faster.tables(done)]
    return Page(verdict, tables, advice, remark, _footnotes(run))


class Action(NamedTuple):
    """What a page offers to copy: a finding's fix, or else the place to edit."""

    text: str
    why_no_fix: str = ""


def action_of(finding: Finding) -> Action:
    if finding.fix:
        return Action(visible_lines(finding.fix))
    if finding.file in (None, HIDDEN):
        return Action("", why_no_fix(finding))
    file = str(finding.file).removeprefix(f"{FOLDERS_LEFT_OUT}/")
    return Action(visible(f"{file}:{finding.line}"), f"{why_no_fix(finding)} The place to edit is")


def gain_in_words(finding: Finding) -> str:
    basis = "measured" if finding.basis == "measured" else "at stake"
    return f"{seconds(finding.seconds)} {basis}" if finding.seconds else ""


def _with_reason(message: str, action: Action) -> str:
    if not action.why_no_fix:
        return message
    return f"{message}\n{action.why_no_fix}" + (f" `{action.text}`." if action.text else "")


def _with_fix(finding: Finding) -> str:
    message, fix = finding.message, visible_lines(finding.fix)
    if fix in message:
        return message
    return f"{message} Fix:\n{fix}" if "\n" in fix else f"{message} Fix: `{fix}`"


def _footnotes(run: Analysis) -> list[str]:
    record, stages, notes = run.record, run.ledger.stages(), []
    if run.ledger.loop:
        has_start_up = {IMPORTS.phase, START_UP.phase} & run.ledger.seconds.keys()
        imports = " (with start-up)" if has_start_up else ""
        notes.append(
            f"The loop took {seconds(stages['in'])}, with {seconds(stages['before'])} before "
            f"it{imports} and {seconds(stages['after'])} after."
        )
    if record.scoring and record.scoring.reason:
        notes.append(visible(f"'auto' chose {record.scoring.strategy!r}: {record.scoring.reason}."))
    if run.gains:
        times = (f"{name} {seconds(record.wall - gain)}" for name, gain in run.gains.items())
        notes.append(f"Forecast: {', '.join(times)}.")
    notes += [
        f"{shortened(feed.name, 40)} gave {feed.samples / (feed.seconds or 1):,.0f} samples/s. It "
        f"waited {seconds(feed.blocked_full)} for the loop, and the loop waited "
        f"{seconds(feed.blocked_empty)} for it."
        for feed in record.feeds[-3:]
    ]
    if memory := record.memory:
        device = f", and {megabytes(memory.device_peak)} on the GPU" if memory.device_peak else ""
        notes.append(f"Memory peaked at {megabytes(memory.host_peak)}{device}.")
    if record.samples and record.frames:
        notes.append(f"~ marks an estimate from a stack sample every {seconds(SAMPLE_SECONDS)}.")
    if record.trial_seconds is not None and record.trials:
        took, off = seconds(record.trial_seconds), " --no-trials turns them off."
        notes.append(f"After the run, trials took {took}, from a budget of {TRIAL_SECONDS} s.")
        notes[-1] += off if record.entry != "python" else ""
    if record.lines:
        notes.append("Line timing slows the traced functions, so their phases look longer.")
    if folded := sum(total.count for total in record.folded):
        notes.append(f"The {folded:,} shortest spans are in the totals but not in the timeline.")
    return [*notes, machine_in_words(record.machine) + "."]


def machine_in_words(machine: Machine) -> str:
    hardware = [machine.gpu, machine.cpu, counted(machine.cores, "core")]
    return visible(", ".join(filter(None, hardware)))
