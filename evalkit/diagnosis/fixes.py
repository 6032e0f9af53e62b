"""Fixes in the terms of the user's framework, and of the way that they started the profile."""

from typing import Any, Literal, NamedTuple

from evalkit.base.libraries import within
from evalkit.changes.change import change_named
from evalkit.timing.record import Option, Record

Framework = Literal["", "evaluate", "lightning", "trainer", "ignite"]
_FRAMEWORKS: dict[Framework, tuple[str, ...]] = {
    "evaluate": ("evalkit.evaluation", "evalkit.experiments"),  # older profiles have the second
    "lightning": ("lightning.pytorch.loops", "pytorch_lightning.loops"),
    "trainer": ("transformers.trainer",),
    "ignite": ("ignite.engine",),
}
_IN_THE_BACKGROUND = {
    "lightning": "Return (output, target) from the step, and score it with AsyncMetrics({}).",
    "trainer": "Score each batch as it comes, with evalkit's attach(trainer, metrics, {}).",
    "ignite": "Do this work in metrics, and run them with evalkit's attach(..., {}).",
}
_VALIDATORS = {
    "lightning": "evalkit.integrations.lightning.BackgroundValidation",
    "trainer": "evalkit.integrations.transformers.attach(..., background=True)",
    "ignite": "evalkit.integrations.ignite.attach_background",
}
NO_GRAD = "import torch\nwith torch.no_grad():\n    ...  # the validation"


class Advice(NamedTuple):
    fix: str
    sentence: str


class Fixes:
    """Each is a setting, or code that has its imports and uses only the program's own names.

    It is empty where that cannot be had.
    """

    def __init__(self, record: Record) -> None:
        self._entry, self._variables = record.entry, record.variables
        stacks = [it.stack for it in record.passes or filter(None, [record.shortage])]
        modules = {record.frames[index].module for stack in stacks for index in stack}
        found = (
            name for name, own in _FRAMEWORKS.items() if any(within(it, own) for it in modules)
        )
        self.framework: Framework = "evaluate" if record.entry == "evaluate" else next(found, "")
        self._has_a_pool = record.scoring is not None

    def code(self, template: str) -> str:
        """With the program's names for {model}, {loader} and {dataset}."""
        try:
            return template.format_map(self._variables)
        except KeyError:
            return ""

    def lines(self, function: str) -> str:
        """How to time a function line by line."""
        if self._entry == "script":
            return f"--lines {function}"
        if self._entry == "cell":
            return f"%%evalkit --lines {function}"
        return f"evalkit.profiling(lines=[{function}])"

    def background(self, strategy: str) -> Advice:
        option = f"strategy={strategy!r}"
        if self._has_a_pool:
            return Advice(option, f"Run the metrics in the background, with {option}.")
        own_loop = "Move this work into the metrics of an evalkit.AsyncEvaluator with {}."
        return Advice("", _IN_THE_BACKGROUND.get(self.framework, own_loop).format(option))

    def prefetch(self) -> Advice:
        if self.framework == "evaluate":
            return Advice("prefetch=2", "Load batches ahead, with prefetch=2.")
        if self.framework == "trainer":
            return self.loader_workers(2)
        fix = self.code("import evalkit\n{loader} = evalkit.prefetch({loader})")
        return Advice(fix, "Load batches ahead, with evalkit.prefetch(loader).")

    def loader_workers(self, count: int, option: Option | None = None) -> Advice:
        own = f"{option.name if option else 'num_workers'}={count}"
        fix = self.setting("loader_workers", count) or own
        return Advice(fix, f"Load batches in worker processes, with {fix}.")

    def persistent_workers(self) -> str:
        return f"{'dataloader_' if self.framework == 'trainer' else ''}persistent_workers=True"

    def setting(self, name: str, value: Any) -> str:
        """The framework's own argument for a `Change`."""
        if self.framework == "evaluate":
            return f"settings=evalkit.Settings({name}={value!r})"
        return change_named(name, value).argument(self.framework, "") if self.framework else ""

    def precision(self, short: str) -> str:
        block = f"import evalkit\nwith evalkit.autocast({short!r}):\n    ...  # the validation"
        return self.setting("precision", short) if self.framework == "evaluate" else block

    def channels_last(self) -> str:
        if self.framework == "evaluate":
            return self.setting("channels_last", True)
        return self.code(
            "import torch\n"
            "torch.nn.utils.convert_conv2d_weight_memory_format({model}, torch.channels_last)\n"
            "torch.nn.utils.convert_conv3d_weight_memory_format({model}, torch.channels_last_3d)"
        )

    def sort_by_length(self) -> str:
        if self.framework == "evaluate":
            return self.setting("sort_by", "length")
        if self.framework == "trainer":
            return self.code("{dataset} = sorted({dataset}, key=lambda it: len(it['input_ids']))")
        return self.code(
            "import evalkit\n{loader} = evalkit.Settings(sort_by='length').rebuild({loader})"
        )

    def every_rank(self) -> Advice:
        if self.framework == "evaluate":
            return Advice("distributed=True", "Call evaluate on every rank, with distributed=True.")
        return Advice(
            self.shard(),
            "Run the loop on every rank, over evalkit.shard(loader), and add the ranks' totals up "
            "after it.",
        )

    def shard(self) -> str:
        return self.code(
            "import evalkit\n"
            "for batch in evalkit.shard({loader}):  # on every rank, over the whole dataset\n"
            "    ...  # add to this rank's sums and counts, with no collective\n"
            "...  # all_reduce the sums and the counts, and then divide"
        )

    def validator(self) -> str:
        return _VALIDATORS.get(self.framework, "evalkit.BackgroundValidator")

    def cached(self, reader: str) -> str:
        """For a function that is given as "module.name"."""
        module, _, name = reader.rpartition(".")
        is_here = module == "__main__"
        imports, target = ("", name) if is_here else (f"import {module}\n", reader)
        return (
            f"import functools\n{imports}"
            f"# At the top level. Callers then share one result, so none may change it.\n"
            f"{target} = functools.cache({target})"
        )

    def keep_less(self) -> str:
        if self.framework != "trainer":
            return ""
        return "preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1)"
