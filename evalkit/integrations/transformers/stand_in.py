"""As much of a Trainer as its `prediction_step` needs in the validator's process."""

import contextlib
import copy
import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Seq2SeqTrainer

from evalkit.base.errors import EvalkitWarning
from evalkit.base.torch_private import uncompiled
from evalkit.distributed.replicas import unwrapped

_ONLY_FOR_TRAINING = (
    *("optimizer", "lr_scheduler", "train_dataset", "eval_dataset", "callback_handler"),
    *("model_init", "compute_metrics", "_memory_tracker", "_eval_dataloaders", "_tr_loss"),
    *("neftune_hook_handle", "optimizer_cls_and_kwargs", "gather_function", "push_in_progress"),
)


_PROGRESS = "_evalkit_progress"  # the text of a model's attribute, which goes with its weights


def stand_in(trainer: Any, device: torch.device, without: tuple[str, ...]) -> Any:
    """A copy that has one process and one device, and lacks the instance attributes `without`."""
    twin, args = copy.copy(trainer), copy.copy(trainer.args)
    vars(args).update(distributed_state=None, _setup_devices=device, _n_gpu=min(args.n_gpu, 1))
    vars(twin).update(dict.fromkeys(_ONLY_FOR_TRAINING))
    vars(twin).update(args=args, accelerator=_OneProcess(device), model_wrapped=trainer.model)
    for name in without:
        vars(twin).pop(name, None)
    twin.log = _left_out
    if isinstance(trainer, Seq2SeqTrainer):  # as its `evaluate` would
        lengths = {"max_length": args.generation_max_length}
        twin._gen_kwargs = {**lengths, "num_beams": args.generation_num_beams}
    return twin


def _left_out(*_: Any, **__: Any) -> None:
    warnings.warn(
        "What the Trainer logs in the middle of a background evaluation is left out.",
        EvalkitWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def with_its_progress(trainer: Any) -> Iterator[None]:
    """For a `submit`, since a loss may depend on the step, or on a weight that is annealed."""

    def plain(owner: Any) -> dict[str, Any]:
        return {name: it for name, it in vars(owner).items() if type(it) in (bool, int, float)}

    attributes = vars(uncompiled(unwrapped(trainer.model)))
    attributes[_PROGRESS] = json.dumps([plain(trainer), plain(trainer.state)])
    try:
        yield
    finally:
        del attributes[_PROGRESS]


def catch_up(twin: Any, model: Any) -> None:
    """In the validator's process, with what `with_its_progress` has sent."""
    if (progress := vars(model).pop(_PROGRESS, None)) is not None:
        for owner, values in zip((twin, twin.state), json.loads(progress), strict=True):
            vars(owner).update(values)


class _OneProcess:
    """For the `Accelerator`, whose state is global and holds the process group."""

    num_processes, process_index, is_main_process, parallelism_config = 1, 0, True, None
    autocast = staticmethod(contextlib.nullcontext)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def unwrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        return unwrapped(model)

    def gather(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    gather_for_metrics = gather
