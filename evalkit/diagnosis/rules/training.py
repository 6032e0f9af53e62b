"""Validation that keeps training waiting."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.diagnosis.ledger import NOT_VALIDATION, Entry
from evalkit.timing.record import CALLER, TRAINING


@rule("too-often")
def too_often(run: Analysis) -> Iterator[Finding]:
    ledger, passes = run.ledger, len(run.record.passes)
    share = ledger.validation / (ledger.with_training or 1)
    if ledger.seconds.get(TRAINING) and passes >= 4 and share > 0.25:
        setting = run.fixes.less_often()
        yield found(
            ledger.validation / 2,
            f"Validation runs {passes:,} times, and takes {share:.0%} of the time with training.",
            f"Validate half as often, by doubling {setting}."
            if setting
            else "Validate half as often.",
            at=run.blame.frame(run.record.passes[-1].stack),
            passes=passes,
            share=share,
        )


@rule("training-waits")
def training_waits(run: Analysis) -> Iterator[Finding]:
    ledger, passes, machine = run.ledger, len(run.record.passes), run.record.machine
    training, validation = ledger.seconds.get(TRAINING, 0.0), ledger.validation
    if not training or passes < 2 or validation < 0.15 * ledger.with_training:
        return
    if machine.spare_gpus:
        where, spare, beside = "device='cuda:1'", "a spare GPU", validation
    else:
        cores = int(machine.cores - _cores_used(run, ledger.of(TRAINING)) + 0.3)
        if machine.gpu or cores < 1:
            return
        own = [
            e for e in ledger.entries if e.lane == CALLER and e.label.phase not in NOT_VALIDATION
        ]
        where, spare = "", counted(cores, "spare core")
        beside = validation * max(1.0, _cores_used(run, own) / cores)
    # Nothing overlaps the training before the first pass, or the last pass.
    together = max(training + beside / passes, training / passes + beside)
    if (gain := ledger.with_training - together) > max(0.1 * ledger.with_training, 0.5):
        yield found(
            gain,
            f"Training waits {seconds(validation)} for {passes:,} validations.",
            f"Validate a copy of the model on {spare} while training goes on.",
            f"The run is forecast to take {seconds(together)} in place of "
            f"{seconds(ledger.with_training)}, once the validator has started.",
            at=run.blame.frame(run.record.passes[-1].stack),
            fix=run.fixes.validate_in_background(where),
            passes=passes,
            forecast=together,
        )


def _cores_used(run: Analysis, entries: list[Entry]) -> float:
    """On average. Without a measurement, one for each of torch's threads."""
    loads = [
        (it.seconds, run.ledger.loads[it.code].cores)
        for it in entries
        if it.code in run.ledger.loads
    ]
    total = sum(spent for spent, _ in loads)
    return (
        sum(spent * cores for spent, cores in loads) / total
        if total
        else run.record.machine.torch_threads
    )
