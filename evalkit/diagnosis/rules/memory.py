"""Memory that grows from batch to batch, or runs out."""

import math
from collections.abc import Iterator

from evalkit.base.text import counted, megabytes, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.fixes import NO_GRAD
from evalkit.diagnosis.hotspots import quoted
from evalkit.diagnosis.rules.batches import resized
from evalkit.timing.record import Growth, Option, Record, Shortage

_WORTH_BYTES = 64 << 20  # over a whole pass
_MEMORY = {"host": "Memory", "device": "The GPU's memory"}
_KEEPS = {
    "outputs": "`{}` keeps it",
    "views": "`{}` keeps a slice of each output, and so all of that output",
    "graph": "`{}` keeps each batch's graph, and so its activations",
    "metric": "The metric `{}` keeps it in its state",
}
_ADVICE = {
    "outputs": "Keep only what the metrics need, such as the argmax, or update them batch by "
    "batch.",
    "views": "Keep a copy of the slice, with .clone(), or .copy() for an array.",
    "graph": "Validate under `with torch.no_grad():`.",
    "metric": "Give that metric less to keep, or use one that keeps only counts.",
}


def _to_blame(record: Record) -> Growth | None:
    """Without it there would have been room. Or it fills much, and nothing else would help."""
    growths, short = record.memory.growth if record.memory else (), record.shortage
    if short is None:
        return None
    least = short.in_use / 10
    if short.lacking:
        least = min(short.lacking, math.inf if short.fits else max(least, _WORTH_BYTES))
    enough = (
        it
        for it in growths
        if it.where == short.where and it.so_far >= max(least, short.in_use / 100)
    )
    return next(enough, None)


def _ran_out(record: Record) -> str:
    return "is about to run out" if record.is_snapshot else "ran out"


@rule("memory-growth")
def memory_growth(run: Analysis) -> Iterator[Finding]:
    record, blamed = run.record, _to_blame(run.record)
    growths = sorted(record.memory.growth if record.memory else (), key=lambda it: -it.per_batch)
    if record.out_of_memory and growths and not growths[0].so_far:  # an older profile
        blamed = growths[0]
    for growth in growths:
        # Without a variable to show for it, the growth may be the allocator's own.
        least = _WORTH_BYTES * (1 if growth.variable else 4)
        if growth.per_batch * growth.batches < least and growth is not blamed:
            continue
        line = record.frames[growth.stack[-1]] if growth.stack else None
        keeps = _KEEPS[growth.what].format(shortened(growth.variable, 40))
        grows = f"{_ran_out(record)}, as it grows" if growth is blamed else "grows"
        yield found(
            0.0,
            (
                f"{_MEMORY[growth.where]} {grows} by {megabytes(growth.per_batch)} for each batch, "
                f"to {megabytes(growth.at_end)} after all {growth.batches:,}.",
                f"{keeps}, at {quoted(line)}." if line else "",
            ),
            _ADVICE[growth.what],
            "torchmetrics' curves keep only counts with thresholds=200, which rounds the score. "
            "Reset the metric after each pass."
            if growth.what == "metric"
            else "",
            at=line,
            fix={"graph": NO_GRAD, "views": ""}.get(growth.what, run.fixes.keep_less())
            or NoFix.CHOICE,
            tier=Tier.FATAL if growth is blamed else Tier.SURE,
            where=growth.where,
            megabytes_per_batch=growth.per_batch / 1e6,
            megabytes_at_end=growth.at_end / 1e6,
            variable=growth.variable,
            cause=growth.what,
        )


def _unexplained(record: Record) -> Shortage | None:
    """By what has piled up."""
    short, blamed = record.shortage, _to_blame(record)
    return None if short and blamed and blamed.so_far >= short.lacking else short


def _figures(short: Shortage) -> str:
    lacks = f", and lacked {megabytes(short.lacking)}" if short.lacking else ""
    return f"It had {megabytes(short.in_use)} in use{lacks}."


@rule("step-too-large")
def step_too_large(run: Analysis) -> Iterator[Finding]:
    short = _unexplained(run.record)
    if short is None or short.rows or run.record.is_snapshot:
        return
    line = run.blame.frame(short.stack)
    yield found(
        0.0,
        (
            f"{_MEMORY[short.where]} ran out in one step{f', at {quoted(line)}' if line else ''}.",
            _figures(short),
        ),
        "Do that step on a part of the rows at a time.",
        "The host may also have room for it, after .cpu()." if short.where == "device" else "",
        fix=NoFix.EDIT,
        at=line,
        tier=Tier.FATAL,
    )


@rule("batch-too-large")
def batch_too_large(run: Analysis) -> Iterator[Finding]:
    if (short := _unexplained(run.record)) is None or not short.rows:
        return
    size, line = short.batch_size or short.rows, run.blame.frame(short.stack)
    fits = min(short.fits * size // max(short.rows, size), size - 1)  # a sample may have many rows
    plain = Option("DataLoader", "batch_size", str(size), "named") if short.batch_size else None
    option = run.options.with_value("batch size", size) or plain
    fix, such_as, more = resized(run, option, fits) if fits else ("", "", "")
    advice = f"Use smaller batches, {such_as}."
    how = "That size fitted in a trial." if short.was_tried else "That size is an estimate."
    if not fits:
        advice = (
            "Give the model smaller inputs, such as tiles or windows, or use a lower precision."
        )
        how = "Even one sample is too large."
    yield found(
        0.0,
        (
            f"{_MEMORY[short.where]} {_ran_out(run.record)} in a batch of "
            f"{counted(size, 'sample')}{f', at {quoted(line)}' if line else ''}.",
            _figures(short),
        ),
        advice,
        f"{how} {more}".rstrip(),
        at=line,
        fix=fix or NoFix.OPTION,
        option=option if fits else None,
        tier=Tier.FATAL,
        changes_score=not fits or any(it.drops_last for it in run.record.passes),
        batch_size=size,
        advised_size=fits,
        was_tried=short.was_tried,
    )
