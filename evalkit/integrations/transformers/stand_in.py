"""As much of a Trainer as its `prediction_step` needs in the validator's process."""

import contextlib
import copy
import warnings
from typing import Any

import torch
from transformers import Seq2SeqTrainer

from evalkit.base.errors import EvalkitWarning
from evalkit.distributed.replicas import unwrapped

_ONLY_FOR_TRAINING = (
    *("optimizer", "lr_scheduler", "train_dataset", "eval_dataset", "callback_handler"),
    *("model_init", "compute_metrics", "_memory_tracker", "_eval_dataloaders", "_tr_loss"),
    *("neftune_hook_handle", "optimizer_cls_and_kwargs", "gather_function", "push_in_progress"),
)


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
