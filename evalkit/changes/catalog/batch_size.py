from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from evalkit.base.checks import whole_number
from evalkit.changes.change import Alters, Change, Job, Options
from evalkit.data.plans import Plan, resized
from evalkit.data.rebuilding import batch_size_of, loading, why_no_plan
from evalkit.data.replanned import replanned

_FILLS_A_CPU = 0.02  # seconds for a batch


class BatchSize(Change):
    """For a copy of the DataLoader, with the same samples and collate function.
    With `drop_last`, it drops the same ones.
    """

    name, alters, phase, order = "batch_size", Alters.BATCHES, "", 1

    def checked(self, value: Any) -> int:
        return whole_number(self.name, value)

    @classmethod
    def why_not(cls, loader: Any) -> str:
        if not _batches_a_stream(loader):
            return why_no_plan(loader)
        if loader.drop_last:
            return (
                "This loader reads an IterableDataset with drop_last=True, so it would drop other "
                "samples. Set drop_last=False."
            )
        return ""

    @classmethod
    def ladders(cls, job: Job) -> Iterable[Iterable[Options]]:
        def sizes(factor: float) -> Iterator[Options]:
            size = job.batch_size
            while size != (size := min(max(int(size * factor), 1), job.samples)):
                is_own = job.loader is not None and size == batch_size_of(job.loader)
                own = None if is_own else size
                yield {cls.name: own} if size > 1 else {cls.name: own, "sort_by": None}

        # A CPU is at its best while a batch fits its caches, and a GPU while it is full.
        is_full = job.device.type == "cpu" and job.batch_seconds > _FILLS_A_CPU
        return map(sizes, (0.5, 2) if is_full else (2, 0.5)) if job.batch_size else ()

    def on_plan(self, plan: Plan, source: Any) -> Plan:
        return resized(plan, self.value)

    def on_loader(self, loader: Any) -> Any:
        plan: Any
        if _batches_a_stream(loader):
            plan = BatchSampler(loader.sampler, self.value, drop_last=False)
        else:
            plan = replanned(loader, self.on_plan, self.value)
        return loading(loader, plan, batch_size=self.value)

    def argument(self, framework: str, device: str) -> str:
        return f"per_device_eval_{self}" if framework == "trainer" else ""

    def finding(self, job: Job) -> str:
        return "small-batches" if self.value > job.batch_size else "large-batches"


def _batches_a_stream(loader: Any) -> bool:
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return is_stream and getattr(loader, "batch_sampler", None) is not None
