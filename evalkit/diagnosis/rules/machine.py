"""A CPU model's threads competing for too few cores."""

from collections.abc import Iterator

from evalkit.base.text import counted, seconds
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.measured import tried
from evalkit.diagnosis.places import Place


@rule("oversubscription")
def oversubscription(run: Analysis) -> Iterator[Finding]:
    cores, threads = run.record.machine.cores, run.record.machine.torch_threads
    busy = _model_time(run, cores_over=0.6 * cores)
    trial, lost = tried(run, "oversubscription"), busy * (1 - cores / threads)
    if threads > cores and (trial.seconds or run.matters(lost)) and not trial.rules_out(run):
        yield found(
            lost,
            f"torch runs {threads} threads on {counted(cores, 'usable core')}, and the model keeps "
            f"them busy for {seconds(busy)}.",
            f"Call torch.set_num_threads({cores}).",
            fix=f"import torch\ntorch.set_num_threads({cores})",
            during=Place("predict"),
            tried=trial,
            threads=threads,
            cores=cores,
        )


@rule("busy-machine")
def busy_machine(run: Analysis) -> Iterator[Finding]:
    """Only for a CPU model in a run that has no workers of its own to compete for the cores."""
    record, machine = run.record, run.record.machine
    has_workers = record.loader_workers or any(it.kind == "process" for it in record.repeats)
    if run.forecaster is None or has_workers or machine.gpu:
        return
    # Threads also wait for each other, such as a tokenizer's. Then this process has every core.
    has_all = _model_time(run, cores_over=0.85 * machine.cores)
    lost = min(record.queued, _model_time(run, cores_over=0.3) - has_all)
    if 1 < machine.torch_threads <= machine.cores and run.matters(lost):
        yield found(
            lost,
            (
                f"Threads wait {seconds(record.queued)} for cores that other processes are using.",
                f"Each operation waits for the slowest of its {machine.torch_threads} threads.",
            ),
            "Free the cores, and profile again.",
            fix=NoFix.OUTSIDE,
            during=Place("predict"),
            tier=Tier.UNTRIED,
            waited=record.queued,
        )


def _model_time(run: Analysis, cores_over: float) -> float:
    loads, entries = run.ledger.loads, run.ledger.of("predict")
    return sum(e.seconds for e in entries if e.code in loads and loads[e.code].cores > cores_over)
