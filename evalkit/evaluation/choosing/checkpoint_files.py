"""What is in a checkpoint's file or folder. Nothing in it is run, and its tensors are mapped."""

import json
import sys
import zipfile
from collections import OrderedDict, deque
from pathlib import Path
from typing import Any

import torch

from evalkit.base.checks import require
from evalkit.base.errors import EvalkitError, InputError
from evalkit.base.system.files import StrPath, absolute, read_text
from evalkit.base.text import shortened

_IN_A_FOLDER = [
    f"{name}{more}"
    for name in ("model.safetensors", "pytorch_model.bin")
    for more in ("", ".index.json")
] + ["adapter_model.safetensors", "adapter_model.bin"]


class Skipped:
    """Stands in for any other object in the file, such as a run's hyperparameters."""

    def __init__(self, *_: object) -> None:
        pass

    __setstate__ = __init__


class _SkippedDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _SkippedList:
    def __new__(cls, *_: object) -> Any:
        return []


def _skipped_class(*_: object) -> Any:
    return Skipped


def weights_file(given: StrPath) -> Path:
    """The file itself, or the one that Trainer or `save_pretrained` wrote into that folder."""
    if (path := absolute(given)).is_file():
        return path
    if found := next((path / it for it in _IN_A_FOLDER if (path / it).is_file()), None):
        return found
    if path.is_dir():
        raise InputError(f"The folder {given} has no {_IN_A_FOLDER[0]}. Give the weights' file.")
    raise InputError(f"There is no checkpoint {given}. Check the path.")


def read(path: Path) -> Any:
    try:
        if path.name.endswith(".index.json"):
            shards = dict.fromkeys(read_json(path)["weight_map"].values())
            return {k: it for shard in shards for k, it in read(path.with_name(shard)).items()}
        if path.suffix == ".safetensors":
            return require("safetensors.torch", "text").load_file(path)
        return _unpickled(path)
    except EvalkitError:
        raise
    except Exception as error:
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise InputError(
            f"Cannot read the weights in {path} ({type(error).__name__}: {shortened(cause, 200)}). "
            "If it is whole and you trust it, load it yourself, and save its state_dict alone."
        ) from error


def read_json(path: Path) -> Any:
    return json.loads(read_text(path, 64 << 20))


def _unpickled(path: Path) -> Any:
    if not zipfile.is_zipfile(path):  # from before torch 1.6
        return torch.load(path, "cpu", weights_only=True)
    others = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([Skipped, *((_stand_in(it), it) for it in others)]):
        return torch.load(path, "cpu", weights_only=True, mmap=True)


def _stand_in(name: str) -> Any:
    """torch adds items only to plain dicts and lists, and calls only classes that it was given."""
    if name == "builtins.getattr":
        return _skipped_class
    module, _, own = name.rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(own)
    if not isinstance(kind, type):
        return _SkippedDict if own.lower().endswith("dict") else Skipped
    kinds = {dict: _SkippedDict, list: _SkippedList, deque: _SkippedList}
    return next((it for base, it in kinds.items() if issubclass(kind, base)), Skipped)
