"""How the model is called."""

import re
from collections.abc import Iterable, Iterator

from evalkit.base.text import counted, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.fixes import NO_GRAD
from evalkit.diagnosis.hotspots import quoted
from evalkit.diagnosis.measured import seconds_of, tried
from evalkit.diagnosis.places import parts
from evalkit.timing.phases import Wait
from evalkit.timing.record import UNACCOUNTED, Frame, ModelCalls, Sample, Shortage

_READS_THE_DEVICE = re.compile(r"\.(item|cpu|tolist|numpy)\(|synchronize\(")  # in users' source


def _first_line(run: Analysis, calls: Iterable[ModelCalls | Shortage]) -> tuple[Frame | None, str]:
    """The line of the first of these calls, and a clause that names it."""
    line = next(filter(None, (run.blame.frame(it.stack) for it in calls)), None)
    return line, f" at {quoted(line)}" if line else ""


@rule("double-forward")
def double_forward(run: Analysis) -> Iterator[Finding]:
    calls, blame, predict = run.record.model_calls, run.blame, run.ledger.seconds["predict"]
    twice = [it for it in calls if it.repeats * 2 >= it.calls]
    wasted = sum(it.repeat_seconds for it in twice)
    for line in {blame.frame(it.stack) for it in twice}:
        # If a line's module calls are all repeats, so is the rest of what the model does there.
        here = [it for it in calls if blame.frame(it.stack) == line]
        sampled = sum(
            it.seconds for it in blame.hotspots if (it.frame, it.phase) == (line, "predict")
        )
        timed = sum(it.seconds for it in here)
        new = timed - sum(
            it.repeat_seconds if it.model else it.seconds for it in here if it in twice
        )
        if new < 0.1 * max(sampled, timed):
            wasted += max(sampled, timed) - sum(it.repeat_seconds for it in here if it in twice)
    if (wasted := min(wasted, predict / 2)) >= max(0.1 * predict, 0.01):
        worst = max(twice, key=lambda it: it.repeat_seconds)
        line, where = _first_line(run, [worst, *twice])
        part = shortened(worst.repeated, 60) if worst.repeated not in ("", worst.model) else ""
        yield found(
            wasted,
            (
                f"The model runs{f' its {part}' if part else ''} a second time "
                f"on the same input{where}.",
                f"That happens {counted(worst.repeats, 'time')}, and takes {seconds(wasted)}.",
            ),
            "Run it once, and take the loss and the predictions from that output.",
            "If you do not need the loss, leave it out.",
            fix=NoFix.EDIT,
            at=line,
            repeats=worst.repeats,
            module=worst.repeated,
        )


@rule("repeated-call")
def repeated_call(run: Analysis) -> Iterator[Finding]:
    calls, passes = enumerate(run.record.model_calls), len(run.record.passes)
    frozen = [
        (seconds_of(run, [at]) * it.frozen.share, it, it.frozen) for at, it in calls if it.frozen
    ]
    spent = sum(it[0] for it in frozen)
    if passes > 1 and run.matters(wasted := spent * (1 - 1 / passes)):
        _, worst, largest = max(frozen, key=lambda it: it[0])
        (line, where), module = _first_line(run, [worst]), shortened(largest.module, 60)
        control = run.options.of(samples_under(run, worst), worst)
        yield found(
            wasted,
            (
                f"{module} gives the same outputs in each of {passes:,} passes{where}.",
                f"It is frozen, gets the same inputs each time, and takes {seconds(spent)} in all.",
                control.sentence,
            ),
            "Compute its outputs once, and keep them from one pass to the next.",
            fix=NoFix.STALE,
            at=line,
            option=control.option,
            module=largest.module,
            passes=passes,
        )


def samples_under(run: Analysis, calls: ModelCalls) -> list[Sample]:
    return [it for it in run.record.samples if it.stack[: len(calls.stack) - 1] == calls.stack[:-1]]


@rule("gradients")
def gradients(run: Analysis) -> Iterator[Finding]:
    """Without gradients there is memory to win, even where there is no time."""
    calls = [it for it in run.record.model_calls if it.with_grad and not it.takes_gradients]
    short = run.record.shortage
    is_fatal = short is not None and short.with_grad
    if (calls or is_fatal) and not (trial := tried(run, "gradients")).fails:
        line, where = _first_line(run, calls or filter(None, [short]))
        yield found(
            0.0,
            (
                f"Gradients are on{where}, but no backward pass follows.",
                f"That keeps every activation in memory{', which ran out' if is_fatal else ''}.",
            ),
            "Call the model under `with torch.no_grad():`.",
            at=line,
            fix=NO_GRAD,
            tier=Tier.FATAL if is_fatal else Tier.SURE,
            tried=trial if (trial.speedup or 0) > 1 else None,
            calls=sum(it.calls for it in calls),
        )


@rule("train-mode")
def train_mode(run: Analysis) -> Iterator[Finding]:
    if calls := [it for it in run.record.model_calls if it.train_mode]:
        line, where = _first_line(run, calls)
        yield found(
            0.0,
            f"The model is in train mode{where}, so dropout and batch statistics change the score.",
            "Call model.eval() first.",
            at=line,
            fix=run.fixes.code("{model}.eval()") or NoFix.NAMES,
            changes_score=True,
            calls=sum(it.calls for it in calls),
        )


@rule("host-sync")
def host_sync(run: Analysis) -> Iterator[Finding]:
    ledger, idle = run.ledger, run.idle_seconds
    if not ledger.devices or ledger.loop is None:
        return
    untimed = (it for it in run.blame.hotspots if it.phase in (UNACCOUNTED, "accumulate", "wait"))
    reads = [it for it in untimed if _READS_THE_DEVICE.search(it.frame.source)]
    waited = ledger.time_in(Wait.device) + sum(it.seconds for it in reads if it.phase != "wait")
    if run.matters(gain := min(waited, idle)):
        line = reads[0].frame if reads else None
        where = f", as at {quoted(line)}" if line else ""
        yield found(
            gain,
            (
                f"The host waits {seconds(waited)} for the GPU{where}.",
                f"The GPU is then idle for {seconds(idle)}.",
            ),
            "Keep .item() and .cpu() out of the loop.",
            "The strategies 'gpu', 'thread' and 'process' all take outputs without waiting.",
            at=line,
            fix="strategy='gpu'" if run.record.scoring else NoFix.EDIT,
            during=parts(Wait.device),
            waited=waited,
            idle=idle,
        )
