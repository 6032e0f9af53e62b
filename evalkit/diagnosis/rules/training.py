"""Validation that keeps training waiting."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.ledger import NOT_VALIDATION, Entry
from evalkit.diagnosis.options import named
from evalkit.timing.record import CALLER, TRAINING, Option


@rule("too-often")
def too_often(run: Analysis) -> Iterator[Finding]:
    ledger, passes = run.ledger, len(run.record.passes)
    share = ledger.validation / (ledger.with_training or 1)
    if ledger.seconds.get(TRAINING) and passes >= 4 and share > 0.25:
        option, fix = _half_as_often(run)
        yield found(
            ledger.validation,
            f"Validation runs {passes:,} times, and takes {share:.0%} of the time with training.",
            f"Validate less often, as with {fix}." if fix else "Validate less often.",
            f"It is now {named(option)}." if option else "",
            fix=fix or NoFix.OPTION,
            option=option,
            tier=Tier.LESS,
            at=run.blame.frame(run.record.passes[-1].stack),
            passes=passes,
            share=share,
        )


def _half_as_often(run: Analysis) -> tuple[Option | None, str]:
    """A whole number counts steps or epochs. A fraction of an epoch cannot grow beyond 1."""
    options = [*run.options.around_the_model("period"), *run.options.all_called("period")]
    numbers = [(it, float(it.value)) for it in options if it.value[:1].isdigit()]
    steps = [it for it in numbers if it[1] > 0 and it[0].value != "1.0"]
    if not steps:
        return None, ""
    # Of a count of steps and a count of epochs, the one that is not at its default is in use.
    option, value = min(steps, key=lambda it: it[1] == 1)
    doubled = min(2 * value, 1.0) if value < 1 else int(2 * value)
    return option, f"{option.name}={doubled}"


@rule("training-waits")
def training_waits(run: Analysis) -> Iterator[Finding]:
    ledger, passes, machine = run.ledger, len(run.record.passes), run.record.machine
    training, validation = ledger.seconds.get(TRAINING, 0.0), ledger.validation
    if not training or passes < 2 or validation < 0.15 * ledger.with_training:
        return
    if machine.spare_gpus:
        where, spare, beside = ", with device='cuda:1'", "a spare GPU", validation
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
    if ledger.with_training - together > max(0.1 * ledger.with_training, 0.5):
        yield found(
            validation,
            f"Training waits {seconds(validation)} for {passes:,} validations.",
            f"Validate a copy of the model on {spare} while training goes on.",
            f"Use {run.fixes.validator()}{where}. "
            f"The run is forecast to take {seconds(together)} in place of "
            f"{seconds(ledger.with_training)}, once the validator has started.",
            fix=NoFix.EDIT,
            at=run.blame.frame(run.record.passes[-1].stack),
            tier=Tier.LESS,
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
