"""Rules that find a CPU model's threads competing for too few cores."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds
from evalkit.report.finding import Evidence, Finding


def oversubscription(evidence: Evidence) -> Iterator[Finding]:
    cores, threads = evidence.record.machine.cores, evidence.record.machine.torch_threads
    busy = _model_time(evidence, cores_over=0.6 * cores)
    if threads > cores and evidence.matters(lost := busy * (1 - cores / threads)):
        yield Finding(
            "oversubscription",
            lost,
            f"torch runs {threads} threads on {counted(cores, 'usable core')}, and the model keeps "
            f"them busy for {seconds(busy)}. Call torch.set_num_threads({cores}).",
        )


def busy_machine(evidence: Evidence) -> Iterator[Finding]:
    """Only for a CPU model in a serial run, where no worker of ours competes for the cores."""
    record, machine = evidence.record, evidence.record.machine
    if evidence.model is None or machine.gpu or not 1 < machine.torch_threads <= machine.cores:
        return
    if evidence.matters(lost := min(record.queued, _model_time(evidence, cores_over=0.3))):
        yield Finding(
            "busy-machine",
            lost,
            f"Threads wait {seconds(record.queued)} for cores that other processes are using, and "
            f"a torch operation waits for the slowest of its {machine.torch_threads} threads. Free "
            f"the cores, or try torch.set_num_threads({machine.torch_threads // 2}).",
        )


def _model_time(evidence: Evidence, cores_over: float) -> float:
    loads, entries = evidence.ledger.loads, evidence.ledger.of("predict")
    return sum(e.seconds for e in entries if e.code in loads and loads[e.code].cores > cores_over)
