from collections.abc import Iterable

from evalkit.changes.change import Alters, Change, Code, Job


class Strategy(Change):
    """The option of `evaluate`, which says where the metrics run."""

    name, alters, phase, order = "strategy", Alters.TIMING, "accumulate", 8
    is_setting, starts_slowly = False, True

    @classmethod
    def values(cls, job: Job) -> Iterable[str]:
        return ["thread", "process"] if job.device.type == "cpu" else ["gpu", "thread", "process"]

    def code(self, device: str) -> Code:
        return Code(f"# Score with evalkit.AsyncEvaluator(metrics, {self}).")
