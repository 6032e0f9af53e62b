"""Fixes in the terms of the user's framework, and of the way that they started the profile."""

from typing import Any, Literal

from evalkit.base.libraries import within
from evalkit.changes.change import change_named
from evalkit.timing.record import Record

Framework = Literal["", "evaluate", "lightning", "trainer", "ignite"]
_FRAMEWORKS: dict[Framework, tuple[str, ...]] = {
    "evaluate": ("evalkit.evaluation", "evalkit.experiments"),  # older profiles have the second
    "lightning": ("lightning.pytorch.loops", "pytorch_lightning.loops"),
    "trainer": ("transformers.trainer",),
    "ignite": ("ignite.engine",),
}


def _attach(options: str) -> str:
    return f"from evalkit.integrations.transformers import attach\nattach(trainer, {options})"


class Fixes:
    """Each is code that runs as printed, with its import, or a setting."""

    def __init__(self, record: Record) -> None:
        self._entry = record.entry
        modules = {record.frames[index].module for it in record.passes for index in it.stack}
        found = (
            name for name, own in _FRAMEWORKS.items() if any(within(it, own) for it in modules)
        )
        self.framework: Framework = "evaluate" if record.entry == "evaluate" else next(found, "")
        self._has_a_pool = record.scoring is not None

    def lines(self, function: str) -> str:
        """How to time a function line by line."""
        if self._entry == "script":
            return f"--lines {function}"
        if self._entry == "cell":
            return f"%%evalkit --lines {function}"
        return f"evalkit.profiling(lines=[{function}])"

    def background(self, strategy: str) -> tuple[str, str]:
        """The fix, and the advice."""
        option = f"strategy={strategy!r}"
        if self._has_a_pool:
            return option, f"Run the metrics in the background, with {option}."
        if self.framework == "lightning":
            return (
                "from evalkit.integrations.lightning import AsyncMetrics\n"
                f"callbacks = [AsyncMetrics(metrics, {option})]",
                f"Return (output, target) from the step, and score it with AsyncMetrics({option}).",
            )
        if self.framework == "trainer":
            return (
                _attach(f"metrics, {option}"),
                f"Score each batch as it comes, with evalkit's attach(trainer, metrics, {option}).",
            )
        if self.framework == "ignite":
            return (
                "from evalkit.integrations.ignite import attach\n"
                f"attach(engine, metrics, {option})",
                f"Do this work in metrics, and run them with evalkit's attach(..., {option}).",
            )
        return (
            f"import evalkit\npool = evalkit.AsyncEvaluator(metrics, {option})",
            f"Move this work into the metrics of an evalkit.AsyncEvaluator with {option}.",
        )

    def prefetch(self) -> tuple[str, str]:
        if self.framework == "evaluate":
            return "prefetch=2", "Load batches ahead, with prefetch=2."
        if self.framework == "trainer":
            return self.loader_workers(2)
        fix = "import evalkit\nloader = evalkit.prefetch(loader)"
        return fix, "Load batches ahead, with evalkit.prefetch(loader)."

    def loader_workers(self, count: int) -> tuple[str, str]:
        fix = self.change("loader_workers", count)
        return fix, f"Load batches in worker processes, with {fix}."

    def persistent_workers(self) -> str:
        return f"{'dataloader_' if self.framework == 'trainer' else ''}persistent_workers=True"

    def change(self, name: str, value: Any, device: str = "cpu") -> str:
        change = change_named(name, value)
        if self.framework == "evaluate" and change.is_setting:
            return f"settings=evalkit.Settings({name}={value!r})"
        return change.argument(self.framework, device) or change.fix(device)

    def sort_by_length(self) -> str:
        """Only `tune` can find what to sort by."""
        if self.framework == "evaluate":
            return "**evalkit.tune(model, loader, metrics, vary=['sort_by', 'batch_size']).options"
        if self.framework == "trainer":
            return "eval_dataset = sorted(eval_dataset, key=lambda it: len(it['input_ids']))"
        return self.change("sort_by", len)

    def less_often(self) -> str:
        settings = {"trainer": "eval_steps", "lightning": "val_check_interval"}
        return settings.get(self.framework, "")

    def validate_in_background(self, option: str) -> str:
        if self.framework == "trainer":
            return _attach(", ".join(filter(None, ("background=True", option))))
        job = ", ".join(filter(None, ("loader", "metrics", option)))
        if self.framework == "lightning":
            return (
                "from evalkit.integrations.lightning import BackgroundValidation\n"
                f"callbacks = [BackgroundValidation({job})]"
            )
        if self.framework == "ignite":
            return (
                "from evalkit.integrations.ignite import attach_background\n"
                f"attach_background(trainer, model, {job})"
            )
        return f"import evalkit\nvalidator = evalkit.BackgroundValidator(model, {job})"

    def keep_less(self) -> str:
        if self.framework != "trainer":
            return ""
        return "preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1)"
