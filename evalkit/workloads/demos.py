"""The demos of `python -m evalkit.profile`: each profiles a job, then tries to make it faster."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evalkit.base.scores import headline
from evalkit.base.system.files import StrPath
from evalkit.base.text import seconds
from evalkit.batches.transfer import accelerator
from evalkit.distributed.launcher import resolve_devices
from evalkit.pool.strategies.strategy import fixed_strategies
from evalkit.trials.comparison import compare
from evalkit.trials.profiling import profiling
from evalkit.trials.tuning.tuner import tune
from evalkit.workloads import digits, mri, tagger, text
from evalkit.workloads.workload import Workload

_WORKLOADS: dict[str, tuple[Callable[[], Workload], str]] = {
    "mri": (mri.load, "Segmenting a brain MRI, scored with Dice and SciPy's Hausdorff distance."),
    "digits": (
        digits.load,
        "Classifying handwritten digits, scored with accuracy, F1 and the loss.",
    ),
    "text": (text.load, "DistilBERT fills in a hidden word in paragraphs of Python's reference."),
}


def run(name: str, devices: Any, train: StrPath | None, dev: StrPath | None) -> Iterator[Any]:
    """What there is to show, as soon as it is ready: text, a Profile, then what made it faster."""
    ranks = None if devices is None else resolve_devices(devices)
    variants: dict[str, Callable[[], Any]]
    if name == "tagger":
        job = tagger.load(train, dev)
        yield f"Tagging {len(job.dev)} sentences for {len(job.model.tags)} tasks, unedited."
        if ranks is None:
            with profiling() as profile:
                tagger.validate(job)
            yield profile
            forms = {"as written": tagger.validate, "fixed": tagger.validate_fixed}
            yield from _compared(
                {label: functools.partial(form, job) for label, form in forms.items()}
            )
            return
        workload = job.workload()
    else:
        load, description = _WORKLOADS[name]
        workload = load()
        yield description
    if name == "text" and ranks is None:
        yield from _tuned(workload)
        return
    if ranks is not None:
        variants = {
            "serial": workload.run,
            f"{len(ranks)} ranks": lambda: workload.run(devices=ranks),
        }
        yield workload.run(devices=ranks)
    else:
        variants = _variants(name, workload)
        workload.run()  # a first pass also pays for imports, and for compiling kernels
        yield workload.run()
    yield from _compared(variants)


def _compared(variants: Mapping[str, Callable[[], Any]]) -> Iterator[Any]:
    yield (comparison := compare(variants))
    yield f"In short: {comparison.verdict}"


def _tuned(workload: Workload) -> Iterator[Any]:
    workload.model.to(accelerator() or "cpu")
    yield (before := workload.run())
    yield "Tuning: a search of a few minutes at most, then a check on all the data."
    yield (tuned := tune(workload.model, workload.batches, workload.metrics, **workload.options))
    yield tuned.code
    after = workload.run(**tuned.options)
    yield "\n".join(
        f"{label} {seconds(result.profile.wall)}, {headline(result.metrics)}"
        for label, result in (("Before:", before), ("Tuned: ", after))
    )


def _variants(name: str, workload: Workload) -> dict[str, Callable[[], Any]]:
    workload.model.to(accelerator() or "cpu")
    variants: dict[str, Callable[[], Any]] = {
        strategy: functools.partial(workload.run, strategy=strategy)
        for strategy in fixed_strategies()
    }
    if name == "mri":
        fast = Workload(workload.model, workload.batches, mri.metrics(built_in=True))
        variants["built-in, serial"] = fast.run
        variants["built-in, gpu"] = functools.partial(fast.run, strategy="gpu")
    return variants
