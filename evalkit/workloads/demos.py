"""The demos of `python -m evalkit.profile`: each profiles a job, then tries to make it faster."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from evalkit.base.files import StrPath
from evalkit.batches.transfer import accelerator
from evalkit.distributed.launcher import resolve_devices
from evalkit.experiments.comparison import compare
from evalkit.pool.strategies.strategy import strategies
from evalkit.recording.session import profiling
from evalkit.workloads import digits, mri, tagger
from evalkit.workloads.workload import Workload


def run(name: str, devices: Any, train: StrPath | None, dev: StrPath | None) -> Iterator[Any]:
    """What there is to show, as soon as it is ready: text, a Profile, then a Comparison."""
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
            yield compare({label: functools.partial(form, job) for label, form in forms.items()})
            return
        workload = job.workload()
    else:
        workload = mri.load() if name == "mri" else digits.load()
        yield {
            "mri": "Segmenting a brain MRI, scored with Dice and SciPy's Hausdorff distance.",
            "digits": "Classifying handwritten digits, scored with accuracy, F1 and the loss.",
        }[name]
    if ranks is not None:
        variants = {
            "serial": workload.run,
            f"{len(ranks)} ranks": lambda: workload.run(devices=ranks),
        }
        yield workload.run(devices=ranks)
    else:
        variants = _variants(name, workload)
        yield workload.run()
    yield compare(variants)


def _variants(name: str, workload: Workload) -> dict[str, Callable[[], Any]]:
    workload.model.to(accelerator() or "cpu")
    variants: dict[str, Callable[[], Any]] = {
        strategy: functools.partial(workload.run, strategy=strategy) for strategy in strategies()
    }
    if name == "mri":
        fast = Workload(workload.model, workload.batches, mri.metrics(built_in=True))
        variants["built-in, serial"] = fast.run
        variants["built-in, gpu"] = functools.partial(fast.run, strategy="gpu")
    return variants
