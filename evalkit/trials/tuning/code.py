"""The kept changes as code, for `evaluate`, a loop of one's own, Trainer and Lightning."""

from collections.abc import Iterator

from evalkit.changes.speed_ups import SHORT_FLOATS
from evalkit.trials.tuning.lengths import Length
from evalkit.trials.tuning.trials import Changes


def code_for(changes: Changes, device: str, batch_size: int | None, volumes: bool) -> str:
    """It runs as it is, given `model` and `loader`, and `length` if that was passed."""
    if not changes:
        return "# No change was kept."
    sort_by = changes.get("sort_by")
    length = f"length = {sort_by!r}" if isinstance(sort_by, Length) else ""
    loader = list(_loader(changes, batch_size))
    model = list(_model(changes, volumes))
    sections = {
        "With evalkit: evalkit.evaluate(model, loader, metrics, **tuned.options)": [""],
        "With Trainer: evalkit's attach(trainer, metrics, **tuned.options)": [""],
        "In your own loop, and in Lightning's val_dataloader() and setup():": [
            "import evalkit\nimport torch",
            *filter(None, [length, *loader, *model]),
        ],
        "In your own loop only:": list(_around_the_loop(changes, device)),
        "For Lightning: Trainer(**lightning_arguments)": list(_lightning(changes)),
        "For Trainer without evalkit: TrainingArguments(**trainer_arguments)": list(
            _trainer(changes)
        ),
    }
    blocks = ("\n".join([f"# {title}", *lines]) for title, lines in sections.items() if lines)
    return "\n\n".join(block.rstrip() for block in blocks)


def _loader(changes: Changes, batch_size: int | None) -> Iterator[str]:
    workers = changes.get("loader_workers", "loader.num_workers")
    size = changes.get("batch_size", batch_size)
    if changes.keys() & {"batch_size", "sort_by"}:
        yield "order = [index for batch in loader.batch_sampler for index in batch]"
        if "sort_by" in changes:
            yield "order.sort(key=lambda index: length(loader.dataset[index]), reverse=True)"
        batching = f"batch_size={size}, sampler=order"
    elif size is None:
        batching = "batch_size=None, sampler=loader.sampler"
    else:
        batching = "batch_sampler=loader.batch_sampler"
    if changes.keys() & {"batch_size", "sort_by", "loader_workers"}:
        yield (
            f"loader = torch.utils.data.DataLoader(\n    loader.dataset, {batching}, "
            f"collate_fn=loader.collate_fn,\n    num_workers={workers}, "
            "pin_memory=loader.pin_memory, worker_init_fn=loader.worker_init_fn,\n)"
        )
    if "prefetch" in changes:
        yield f"loader = evalkit.prefetch(loader, {changes['prefetch']})"


def _model(changes: Changes, volumes: bool) -> Iterator[str]:
    if changes.get("channels_last"):
        yield f"model.to(memory_format=torch.channels_last{'_3d' * volumes})"
    if changes.get("precision") == "tf32":
        yield "torch.set_float32_matmul_precision('high')  # for training too"
    if changes.get("compile"):
        yield "model.compile()"


def _around_the_loop(changes: Changes, device: str) -> Iterator[str]:
    if "strategy" in changes:
        yield f"# Score with evalkit.AsyncEvaluator(metrics, strategy={changes['strategy']!r})."
    if dtype := SHORT_FLOATS.get(changes.get("precision", "")):
        yield f"with torch.no_grad(), torch.autocast({device!r}, {dtype}):"
        yield "    ...  # the loop; give the metrics output.float()"


def _lightning(changes: Changes) -> Iterator[str]:
    if "strategy" in changes:
        yield f"# Score with evalkit's AsyncMetrics(metrics, strategy={changes['strategy']!r})."
    if (precision := changes.get("precision")) in SHORT_FLOATS:
        mixed = f"{precision.removeprefix('fp')}-mixed"
        yield f"lightning_arguments = dict(precision={mixed!r})  # for training too"


def _trainer(changes: Changes) -> Iterator[str]:
    names = {
        "batch_size": "per_device_eval_batch_size",
        "loader_workers": "dataloader_num_workers",
        "compile": "torch_compile",
    }
    arguments = [f"{name}={changes[key]}" for key, name in names.items() if key in changes]
    arguments += [f"{changes['precision']}=True"] if "precision" in changes else []
    if arguments:
        for_training = changes.keys() & {"loader_workers", "compile", "precision"}
        remark = "  # all but the batch size are for training too" * bool(for_training)
        yield f"trainer_arguments = dict({', '.join(arguments)}){remark}"
    if "sort_by" in changes:
        yield "eval_dataset = torch.utils.data.Subset(loader.dataset, order)"
