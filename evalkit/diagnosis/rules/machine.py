"""A CPU model's threads competing for too few cores."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule


@rule("oversubscription")
def oversubscription(run: Analysis) -> Iterator[Finding]:
    cores, threads = run.record.machine.cores, run.record.machine.torch_threads
    busy = _model_time(run, cores_over=0.6 * cores)
    if threads > cores and run.matters(lost := busy * (1 - cores / threads)):
        fix = f"torch.set_num_threads({cores})"
        yield found(
            lost,
            f"torch runs {threads} threads on {counted(cores, 'usable core')}, and the model keeps "
            f"them busy for {seconds(busy)}.",
            f"Call {fix}.",
            fix=fix,
            threads=threads,
            cores=cores,
        )


@rule("busy-machine")
def busy_machine(run: Analysis) -> Iterator[Finding]:
    """Only for a CPU model in a serial run, where no worker of ours competes for the cores."""
    record, machine = run.record, run.record.machine
    if run.forecaster is None or machine.gpu or not 1 < machine.torch_threads <= machine.cores:
        return
    # Threads also wait for each other, such as a tokenizer's. Then this process has every core.
    has_all = _model_time(run, cores_over=0.85 * machine.cores)
    if run.matters(lost := min(record.queued, _model_time(run, cores_over=0.3) - has_all)):
        fix = f"torch.set_num_threads({machine.torch_threads // 2})"
        yield found(
            lost,
            (
                f"Threads wait {seconds(record.queued)} for cores that other processes are using.",
                f"Each operation waits for the slowest of its {machine.torch_threads} threads.",
            ),
            f"Free the cores, or try {fix}.",
            fix=fix,
            waited=record.queued,
        )


def _model_time(run: Analysis, cores_over: float) -> float:
    loads, entries = run.ledger.loads, run.ledger.of("predict")
    return sum(e.seconds for e in entries if e.code in loads and loads[e.code].cores > cores_over)
