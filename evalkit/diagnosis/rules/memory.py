"""Memory that grows from batch to batch."""

from collections.abc import Iterator

from evalkit.base.text import megabytes, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.diagnosis.hotspots import quoted

_WORTH_BYTES = 64 << 20  # over a whole pass


@rule("memory-growth")
def memory_growth(run: Analysis) -> Iterator[Finding]:
    record = run.record
    growths = sorted(record.memory.growth if record.memory else (), key=lambda it: -it.per_batch)
    for growth in growths:
        # Without a variable to show for it, the growth may be the allocator's own.
        least = _WORTH_BYTES * (1 if growth.variable else 4)
        is_to_blame = record.out_of_memory and growth is growths[0]
        if growth.per_batch * growth.batches < least and not is_to_blame:
            continue
        line = record.frames[growth.stack[-1]] if growth.stack else None
        kept = f"`{shortened(growth.variable, 40)}` keeps it, at {quoted(line)}." if line else ""
        where = "Memory" if growth.where == "host" else "The GPU's memory"
        yield found(
            0.0,
            (
                f"{where} grows by {megabytes(growth.per_batch)} for each batch, to "
                f"{megabytes(growth.at_end)} after all {growth.batches:,}.",
                kept,
            ),
            "Keep only what the metrics need, such as the argmax, or update them batch by batch.",
            at=line,
            fix=run.fixes.keep_less(),
            where=growth.where,
            megabytes_per_batch=growth.per_batch / 1e6,
            megabytes_at_end=growth.at_end / 1e6,
            variable=growth.variable,
        )
